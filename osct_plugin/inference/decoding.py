"""A checkpoint's model and its beam search, with no DATA folder."""

from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.dataclass.configs import GenerationConfig
from omegaconf import OmegaConf
from torch import Tensor

import osct_plugin.register  # noqa: F401
from osct_plugin.errors import UserError
from osct_plugin.tasks.checkpoints import open_alone
from osct_plugin.tasks.generation import DecodingTask, Hypotheses
from osct_plugin.tasks.prior_options import Constraints, PriorConfig

DEFAULT_BEAM = 5


class Decoder:
    """It runs on a GPU if there is one."""

    def __init__(self, path: Path, prior: PriorConfig | None = None) -> None:
        checkpoint = open_alone(path)
        self.task_state = checkpoint["task_state"]
        self._task = _StandaloneTask(prior or PriorConfig(), self.task_state)
        self.dictionary, self.max_length = self._task.target_dictionary, self._task.max_length
        self.model = self._task.build_model(
            OmegaConf.create(checkpoint["cfg"]["model"]), from_checkpoint=True
        )
        self.model.load_state_dict(checkpoint["model"])
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model.to(self._device).eval()

    def search(
        self, net_input: dict[str, Tensor], beam: int = DEFAULT_BEAM, no_repeat: int = 0
    ) -> Hypotheses:
        """Each image's texts, the best first."""
        options = GenerationConfig(beam=beam, max_len_b=self.max_length, no_repeat_ngram_size=no_repeat)
        generator = self._task.build_generator([self.model], options)
        on_device = {name: part.to(self._device) for name, part in net_input.items()}
        return self._task.inference_step(generator, [self.model], {"net_input": on_device})


class _StandaloneTask(DecodingTask):
    """What fairseq needs to build a model and its generator, from a checkpoint's `task_state`."""

    def __init__(self, cfg: PriorConfig, state: dict[str, Any]) -> None:
        super().__init__(cfg)
        self.feature_width, self.max_length = state["feature_width"], state["max_length"]
        self._dictionary = Dictionary()
        for symbol in state["vocabulary"]:
            self._dictionary.add_symbol(symbol)
        self.constraints = Constraints(cfg, self._dictionary, _no_training_texts, state.get("prior"))


def _no_training_texts() -> Any:
    raise UserError(
        "The checkpoint does not carry this n-gram prior. "
        "Name its DATA folder, or a text file with a text on each line, with --prior-path."
    )
