"""The choices of `--prior`: each one's settings, and how it is made from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from osct_plugin.data.folder import DataFolder
from osct_plugin.errors import require
from osct_plugin.priors.base import Prior
from osct_plugin.priors.kenlm_prior import KenlmPrior
from osct_plugin.priors.neural import NeuralPrior
from osct_plugin.priors.ngram import NgramPrior, choose_ngrams, count_ngrams
from osct_plugin.sources.captions.record import checked
from osct_plugin.sources.text_files import numbered_lines, read_text
from osct_plugin.tasks.checkpoints import open_language_model
from osct_plugin.text.language_model import LanguageModel
from osct_plugin.text.vocabulary import Vocabulary

Settings = dict[str, Any]
TrainingTexts = Callable[[], Iterable[str]]


@dataclass(frozen=True)
class PriorSource:
    dictionary: Dictionary
    vocabulary: Vocabulary
    settings: Settings
    """A builder writes back those that it settles itself."""
    content: dict[str, Any] | None
    """This prior's `content`, if the checkpoint carries it."""
    training_texts: TrainingTexts


Builder = Callable[[PriorSource], Prior | None]
PRIOR_BUILDERS: dict[str, Builder] = {}
PRIOR_DEFAULTS: dict[str, Settings] = {}


def register_prior(name: str, **defaults: Any) -> Callable[[Builder], Builder]:
    """`defaults` names the fields of `PriorSettings` that this prior reads."""

    def register(builder: Builder) -> Builder:
        PRIOR_BUILDERS[name], PRIOR_DEFAULTS[name] = builder, defaults
        return builder

    return register


register_prior("none")(lambda source: None)


@register_prior("ngram", prior_path=None, prior_order=None, prior_min_count=None)
def _ngram(source: PriorSource) -> Prior:
    dictionary, content = source.dictionary, source.content
    path, order, min_count = (source.settings[f"prior_{name}"] for name in ("path", "order", "min_count"))
    require(order is None or order >= 2, "--prior-order starts from 2.")
    require(min_count is None or min_count >= 1, "--prior-min-count starts from 1.")
    if content is None:
        written = _texts_at(Path(path)) if path else source.training_texts()
        texts = [*filter(None, map(source.vocabulary.encode, written))]
        order, min_count = choose_ngrams(texts, dictionary.eos(), order, min_count)
        source.settings.update(prior_order=order, prior_min_count=min_count)
        content = count_ngrams(texts, dictionary, order, min_count)
    require(
        len(content["words"]) > 0,
        f"No pair of the dictionary's words occurs {min_count} times in {path or 'the training text'}, "
        "so the ngram prior would allow nothing. Lower --prior-min-count.",
    )
    return NgramPrior(dictionary, content, order)


@register_prior("kenlm", prior_path=None, prior_threshold=1e-3)
def _kenlm(source: PriorSource) -> Prior:
    path, content = source.settings["prior_path"], source.content
    require(
        bool(path), "--prior kenlm needs --prior-path: an ARPA or binary model. `osct estimate-lm` makes one."
    )
    model = LanguageModel.from_bytes(content["file"].numpy()) if content else LanguageModel(Path(path))
    model.check_is_over(source.vocabulary)
    return KenlmPrior(source.dictionary, model, source.settings["prior_threshold"])


@register_prior("neural", prior_path=None, prior_threshold=5e-5, prior_threshold_cap=0.01)
def _neural(source: PriorSource) -> Prior:
    path = source.settings["prior_path"]
    require(
        bool(path), "--prior neural needs --prior-path: a checkpoint from fairseq-train --task caption_lm."
    )
    content = source.content or open_language_model(path, source.dictionary)
    return NeuralPrior(
        source.dictionary, content, source.settings["prior_threshold"], source.settings["prior_threshold_cap"]
    )


def _texts_at(path: Path) -> list[str]:
    if path.is_dir():
        return [text for example in DataFolder(path).examples("train") for text in example.references]
    return [checked(line, f"{path}, line {number}") for number, line in numbered_lines(read_text(path))]
