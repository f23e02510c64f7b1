"""A tuned pretrained captioner as a folder that transformers loads by itself."""

import logging
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from osct_plugin.errors import UserError, require
from osct_plugin.files import locked, write_text
from osct_plugin.models.pretrained import add_adapter
from osct_plugin.sources.regions import check_revision
from osct_plugin.tasks.checkpoints import open_alone
from osct_plugin.vision import captioners
from osct_plugin.vision.vision_models import transformers_quiet

logger = logging.getLogger(__name__)

CARD = "README.md"
_MARK = "tags:\n- osct\n"
_CARD = """---
base_model: {base}
pipeline_tag: image-text-to-text
library_name: transformers
{mark}---

# A tuned captioner

This is {base} (revision {revision}), with a LoRA adapter from osct merged in.
The base model's licence applies.
{score}
It was tuned on this one prompt, with each photo as one unsplit view, so ask it the same way:

```python
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

folder = "."
processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
messages = [{{"role": "user", "content": [{{"type": "image"}}, {{"type": "text", "text": {prompt!r}}}]}}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
inputs = processor(text=text, images=[Image.open("photo.jpg")], return_tensors="pt"{options})
output = model.generate(**inputs)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
```
"""


def export_merged(source: Path, out: Path) -> None:
    checkpoint = open_alone(source)
    state, settings = checkpoint["task_state"], checkpoint["cfg"]["model"]
    if settings["_name"] != "pretrained":
        raise UserError(
            f"{source} is a {settings['_name']}, which transformers does not have. Leave out --format."
        )
    _check_destination(out, state["extractor"]["name"])
    name = state["extractor"]["name"]
    check_revision(state["extractor"], {"name": name, "revision": captioners.revision(name)})
    # In half precision, merging would round much of the adapter away.
    model, processor = captioners.load_model(name), captioners.load_processor(name)
    _merge(model, settings["lora_rank"], checkpoint["model"])
    model.generation_config.update(
        max_new_tokens=state["max_length"], eos_token_id=captioners.end_token(model, processor)
    )
    if state.get("prior"):
        logger.warning(
            "transformers will not apply this model's prior or repetition rule, so its texts may differ."
        )

    out = out.resolve()
    unfinished = out.with_name(f"{out.name}.partial")
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        locked(out.with_name(f".{out.name}.lock"), f"Another command is writing {out}."),
        transformers_quiet(),
    ):
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            model.save_pretrained(unfinished)
            processor.save_pretrained(unfinished)
            write_text(unfinished / CARD, _card(state, settings["prompt"], processor))
            out.mkdir(exist_ok=True)
            for file in unfinished.iterdir():
                file.replace(out / file.name)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _check_destination(out: Path, base: str) -> None:
    is_export = (out / CARD).is_file() and _MARK in (out / CARD).read_text("utf-8", errors="replace")
    is_empty = not out.exists() or (out.is_dir() and not any(out.iterdir()))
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


def _card(state: dict[str, Any], prompt: str, processor: Any) -> str:
    name, cider = state["extractor"]["name"], state.get("validation_cider")
    start = processor.tokenizer.bos_token
    has_start = bool(start) and captioners.chat(processor, prompt, 1).startswith(start)
    return _CARD.format(
        base=Path(name).name if Path(name).is_dir() else name,
        mark=_MARK,
        revision=state["extractor"]["revision"],
        score=f"Its greedy texts scored {cider:.1f} CIDEr on its own validation split.\n" if cider else "",
        prompt=prompt,
        options=", add_special_tokens=False" * has_start,
    )
