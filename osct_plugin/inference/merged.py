"""A tuned pretrained captioner as a folder that transformers loads by itself."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from osct_plugin.data.staging import current, staged
from osct_plugin.errors import UserError, require
from osct_plugin.inference.card import CARD, MARK, card_of
from osct_plugin.models.pretrained import add_adapter
from osct_plugin.priors.repetition import Repetition
from osct_plugin.tasks.checkpoints import open_alone
from osct_plugin.vision import captioners
from osct_plugin.vision.origins import moved
from osct_plugin.vision.vision_models import transformers_quiet

logger = logging.getLogger(__name__)


def export_merged(source: Path, out: Path, extractor: str | None = None) -> None:
    """`extractor` is where the base model has moved to."""
    checkpoint = open_alone(source)
    state, settings = checkpoint["task_state"], checkpoint["cfg"]["model"]
    if settings["_name"] != "pretrained":
        raise UserError(
            f"{source} is a {settings['_name']}, which transformers does not have. Leave out --format."
        )
    base = moved(state["extractor"], extractor)
    _check_destination(out, base["name"])
    # In half precision, merging would round much of the adapter away.
    model, processor = captioners.recorded_model(base), captioners.recorded_processor(base)
    _merge(model, settings["lora_rank"], checkpoint["model"])
    end = captioners.recorded_end_token(base, model, processor)
    model.generation_config.update(max_new_tokens=state["max_length"], eos_token_id=end)
    constraint = (state.get("prior") or {}).get("settings", {})
    if "repetition" in constraint:
        model.generation_config.update(no_repeat_ngram_size=Repetition.size)
    if "prior" in constraint:
        logger.warning("transformers has nothing like this model's prior, so the folder writes without it.")

    with staged(out, last=CARD) as unfinished, transformers_quiet():
        try:
            model.save_pretrained(unfinished)
            processor.save_pretrained(unfinished)
        except Exception as error:  # safetensors and tokenizers raise their own over the system's.
            if "os error" in str(error):
                raise OSError(str(error)) from error
            raise
        (unfinished / CARD).write_text(card_of(state, settings["prompt"], processor), "utf-8")


def _check_destination(out: Path, base: str) -> None:
    card = current(out, CARD)
    is_export = card.is_file() and MARK in card.read_text("utf-8", errors="replace")
    is_empty = not out.exists() or (out.is_dir() and not any(out.glob("[!.]*")))
    require(is_empty or is_export, f"{out} exists, and is no earlier export. Give --out a new folder.")
    require(
        out.resolve() != Path(base).resolve(),
        f"{out} is the base model, and would be overwritten. Name another.",
    )


def _merge(model: Any, rank: int, weights: dict[str, Tensor]) -> None:
    adapter = nn.ModuleList(add_adapter(model, rank))
    adapter.load_state_dict({key.removeprefix("decoder.adapter."): part for key, part in weights.items()})
    for path, layer in list(model.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.merge()
            model.set_submodule(path, layer.get_base_layer())
    del model.get_decoder().peft_config
