"""Refusing a recipe's flags now, and not when their stage's turn has come."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from typing import Any

from osct_plugin.compat import import_fairseq_quietly
from osct_plugin.errors import UserError, require
from osct_plugin.options import flag_of
from osct_plugin.run.commands import files_of
from osct_plugin.run.stages import PARENT, Stage
from osct_plugin.text.vocabulary import Vocabulary


def check_stages(
    stages: Sequence[Stage],
    command: Callable[[Stage], list[str]],
    vocabulary: Vocabulary,
    texts: Sequence[str],
    max_length: int,
) -> None:
    """Take each stage as far as `fairseq-train` goes before it needs the features and the checkpoints."""
    import_fairseq_quietly()
    import osct_plugin.register  # noqa: F401
    from osct_plugin.rewards.spec import parse_reward
    from osct_plugin.tasks import adapter, flags
    from osct_plugin.tasks.pacing import Pacer
    from osct_plugin.tasks.prior_options import Constraints
    from osct_plugin.tasks.validation import term_figures

    models: dict[str, dict[str, Any]] = {}
    # A variant's seeds have the same flags.
    for name, stage in {stage.variant or stage.name: stage for stage in stages}.items():
        try:
            files_of(stage)
            cfg = _config_of(command(stage))
            require(
                stage.updates > 0 or cfg.checkpoint.patience > 0,
                "--max-update 0 needs --patience, or it never ends.",
            )
            if stage.role == "prior":
                continue
            require(cfg.task._name == "captioning", "A captioner needs --task captioning.")
            flags.check_command(cfg)
            flags.check_training_flags(cfg, term_figures(parse_reward(cfg.task.reward)))
            Pacer.is_wanted(cfg.task)
            needs = getattr(adapter.criterion_class(cfg.criterion), "needs", None)
            default_prior = needs(cfg.criterion, max_length).default_prior if needs else "none"
            if "--prior-path" not in stage.needs:
                Constraints(cfg.task, vocabulary, lambda: texts, None, default_prior)
            models[name] = {key: value for key, value in cfg.model.items() if key != "dropout"}
            for key, value in models.get(stage.needs.get(PARENT, ""), {}).items():
                require(
                    models[name].get(key) == value,
                    f"{'--arch' if key == '_name' else flag_of(key)} must be the warm start's {value}. "
                    "The keys model and target change both.",
                )
        except UserError as error:
            raise UserError(f"The recipe's {name} cannot be trained. {error}") from error


def _config_of(command: list[str]) -> Any:
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    try:
        with redirect_stderr(io.StringIO()) as said:
            return convert_namespace_to_omegaconf(
                options.parse_args_and_arch(options.get_training_parser(), command[1:])
            )
    except SystemExit as error:
        raise UserError(f"fairseq says: {said.getvalue().rpartition('error: ')[2].strip()[:300]}") from error
    except Exception as error:  # argparse, hydra and omegaconf each have errors of their own.
        raise UserError(f"fairseq says: {' '.join(str(error.__cause__ or error).split())[:300]}") from error
