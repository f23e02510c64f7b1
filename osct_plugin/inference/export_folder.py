"""Export a fine-tuned VLM as a folder that needs no osct: a merged model or a PEFT adapter, with a card."""

import inspect
import json
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers
from PIL import Image

from osct_plugin.data.example import Example, Fields
from osct_plugin.data.features.hub import optional_file, transformers_quiet
from osct_plugin.data.images import upright_rgb
from osct_plugin.formats.checkpoint import Checkpoint, TaskState, load_checkpoint
from osct_plugin.formats.extractor import commit_to_load, is_folder, moved
from osct_plugin.formats.fingerprint import digest_of_json
from osct_plugin.inference.decoding import Decoder
from osct_plugin.inference.features import FeatureReader
from osct_plugin.inference.model import PROMPT
from osct_plugin.priors.base import BANNED_LOGIT
from osct_plugin.tasks.dataset import padded_regions
from osct_plugin.text.vocabulary import END, on_one_line
from osct_plugin.util.errors import require
from osct_plugin.util.files import current, staged
from osct_plugin.vlm import families, loading
from osct_plugin.vlm.decoder import FIRST_ID, load_adapter
from osct_plugin.vlm.prompts import Prompt, filled

logger = logging.getLogger(__name__)

TRIAL_TOKENS = 8
TOLERANCE = 0.01
"""Of the logits' error, relative to their spread."""

CARD = "README.md"
_SIGNATURE = "\n<!-- osct digest "
_CARD_TEMPLATE = """\
---
base_model: {{ base }}
pipeline_tag: image-text-to-text
library_name: {{ "transformers" if merged else "peft" }}
tags:
- osct
---

# A fine-tuned captioner

This is {{ base }} (revision {{ state.extractor.revision }}), with a LoRA adapter from osct \
{{ "merged in" if merged else "to load onto it" }}.
The base model's licence applies.

{% if "prior" in state.decoding_settings %}
{# Its score was under the prior, and so is not this folder's. #}
In osct its captions keep to a language prior. Here they do not, so they may differ.

{% elif test %}
In osct, with a beam of {{ test.beam }}, it scored {{ "%.1f" | format(test.CIDEr) }} CIDEr\
{{ " (95% interval: {:.1f} to {:.1f})".format(*test.interval) if test.interval else "" }} on the \
{{ "{:,}".format(test.images) }} images of its {{ test.split }} split. \
The code below is greedy, unless `generate` is given `num_beams={{ test.beam }}`.

{% endif %}
{% if "repetition" in state.decoding_settings %}
In osct it has a {{ state.decoding_settings.repetition }} on repeating \
{{ state.decoding_settings.repetition_size }} words in a row. transformers has \
no such rule, so some captions are different here. Do not set `no_repeat_ngram_size`: it counts \
tokens, and those of the prompt too, and so misspells names and numbers.

{% endif %}
It was tuned on this one prompt, with each image as one upright view, so ask it the same way:

```python
import re
from typing import Any

import numpy as np
from PIL import Image, ImageFilter
{% if merged %}
from transformers import AutoModelForImageTextToText, AutoProcessor
{% else %}
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig
{% endif %}


{{ functions | join("\\n\\n") }}

folder = "."
processor = AutoProcessor.from_pretrained(folder)
{% if merged %}
model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
{% else %}
config = PeftConfig.from_pretrained(folder)
base = AutoModelForImageTextToText.from_pretrained(
    config.base_model_name_or_path, revision=config.revision, dtype="float32"
)
base.generation_config = GenerationConfig.from_pretrained(folder)
model = PeftModel.from_pretrained(base, folder)
{% endif %}
{% if fields %}
prompt = filled({{ prompt }}, {{ fields }}, processor.tokenizer)
{% else %}
prompt = {{ prompt }}
{% endif %}
messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
image = upright_rgb(Image.open("photo.jpg"))
{% if side %}
image = image.resize(({{ side }}, {{ side }}))
{% endif %}
inputs = processor(text=text, images=[image], return_tensors="pt"\
{% for name, value in options.items() %}, {{ name }}={{ value }}{% endfor %})
output = model.generate(**inputs)
tokens = output[0, inputs["input_ids"].shape[1] :]
print(on_one_line(processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)))
```
{% if vllm_options and not merged %}

vLLM takes an adapter's processor from the base model. For one view, give it \
`mm_processor_kwargs={{ vllm_options }}`.
{% endif %}

"""


def export_folder(source: Path, out: Path, merges: bool, extractor: str | None = None) -> None:
    """Write the checkpoint `source` to the folder `out`. `extractor` is where the base model has moved to."""
    checkpoint = load_checkpoint(source)
    require(
        checkpoint.arch == "pretrained",
        f"{source} is a {checkpoint.arch}, which transformers does not have. Leave out --format.",
    )
    state = checkpoint.state
    config = checkpoint.cfg["model"]
    base = state.extractor = moved(state.extractor, extractor)
    _check_destination(out, base["name"], merges)
    # Always in float32: half precision would round part of the adapter away, and change most captions.
    model, processor = loading.load_recorded(base)
    # The base model's own config may sample, or penalise repetition.
    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        min_new_tokens=1,
        max_new_tokens=state.max_length,
        bos_token_id=processor.tokenizer.bos_token_id,
        eos_token_id=loading.end_token(model, processor, base),
        pad_token_id=processor.tokenizer.pad_token_id,
    )
    model = load_adapter(model, config["lora_rank"], checkpoint.weights)
    if "prior" in state.decoding_settings:
        logger.warning("transformers has nothing like this model's prior, so the folder captions without it.")

    with staged(out, last=CARD) as folder, transformers_quiet():
        try:
            if merges:
                model.merge_and_unload().save_pretrained(folder)
            else:
                _save_adapter(model, base, folder)
            _save_processor(processor, base, folder)
        except Exception as error:  # safetensors and tokenizers raise their own over the system's.
            if "os error" in str(error):
                raise OSError(error) from error
            raise
        (folder / PROMPT).write_text(config["prompt"], "utf-8")
        (folder / CARD).write_text(_signed(_card(state, config["prompt"], processor, merges)), "utf-8")
        # safetensors writes files that their owner alone can read.
        for file in folder.glob("*.safetensors"):
            with suppress(OSError):
                shutil.copymode(folder / CARD, file)
        del model
        _check_export(folder, checkpoint, type(processor).from_pretrained(folder), merges)


def _signed(card: str) -> str:
    """Add the card's digest, by which a later export can tell that no one has edited it."""
    return f"{card}{_SIGNATURE}{digest_of_json(card)} -->\n"


def _check_destination(out: Path, base: str, merges: bool) -> None:
    file = current(out, CARD)
    card = file.read_text("utf-8", errors="replace") if file.is_file() else ""
    is_export = card == _signed(card.rpartition(_SIGNATURE)[0])
    is_same_format = current(out, "adapter_config.json").exists() != merges
    require(
        not (out.is_file() or any(out.glob("[!.]*"))) or (is_export and is_same_format),
        f"{out} exists, and is no unedited export of this --format. Give --out a new folder.",
    )
    require(
        out.resolve() != Path(base).resolve(),
        f"{out} is the base model, and would be overwritten. Name another.",
    )


def _save_adapter(model: Any, base: dict[str, Any], folder: Path) -> None:
    config = model.active_peft_config
    if is_folder(base):
        config.base_model_name_or_path = str(Path(base["name"]).resolve())
        logger.warning("The adapter names its base model by the path %s. Share that too.", base["name"])
    else:
        config.base_model_name_or_path = base["name"]
        config.revision = base["revision"]
    model.save_pretrained(folder, save_embedding_layers=False)
    model.generation_config.save_pretrained(folder)


def _save_processor(processor: Any, base: dict[str, Any], folder: Path) -> None:
    """Save the processor, with the base model's files for the video processor, which osct does not load."""
    processor.save_pretrained(folder)
    commit = commit_to_load(base["name"], base.get("revision"))
    for name in "preprocessor_config.json", loading.VIDEO_CONFIG, "processor_config.json":
        source = optional_file(base["name"], commit, name)
        if source and name == "processor_config.json":
            settings = json.loads(Path(source).read_bytes()) | json.loads((folder / name).read_bytes())
            (folder / name).write_text(json.dumps(settings, indent=2), "utf-8")
        elif source:
            shutil.copyfile(source, folder / name)


def _card(state: TaskState, prompt: str, processor: Any, merged: bool) -> str:
    """Write the model card, whose code prepares the image and the prompt with osct's own functions."""
    names = Prompt(prompt, processor.tokenizer).names if state.fills_prompt else []
    base = state.extractor["name"]
    return jinja2.Template(_CARD_TEMPLATE, trim_blocks=True).render(
        base=Path(base).name if is_folder(state.extractor) else base,
        state=state,
        test=state.test,
        merged=merged,
        prompt=repr(prompt),
        fields={name: f"The photo's {name}" for name in names},
        functions=[_source_of(upright_rgb), _source_of(on_one_line)]
        + ([_source_of(filled)] if names else []),
        side=families.square_side(processor),
        options=loading.call_options(processor),
        vllm_options=families.one_view_kwargs(processor),
    )


def _source_of(function: Callable[..., Any]) -> str:
    """A function's source code, after that of its constants and of the functions that it calls."""
    source = inspect.getsource(function)
    constants = "".join(
        f"{name} = {value!r}\n"
        for name, value in function.__globals__.items()
        if name.isupper() and name in source
    )
    called = filter(inspect.isfunction, inspect.getclosurevars(function).globals.values())
    return "\n\n".join([constants, *map(_source_of, called), source]).lstrip()


@torch.no_grad()
def _check_export(folder: Path, checkpoint: Checkpoint, processor: Any, merged: bool) -> None:
    """Refuse a folder unless transformers decodes a trial image from it greedily, with osct's logits."""
    state = checkpoint.state
    image: Any = Image.radial_gradient("L").resize((320, 200)).convert("RGB")
    prompt = Prompt(checkpoint.cfg["model"]["prompt"], processor.tokenizer)
    example = Example(
        "trial", images=[image], fields=Fields(dict.fromkeys(prompt.names, "The Alamo in 1836"))
    )
    inputs = loading.inputs_of(
        processor, prompt(example.fields) if state.fills_prompt else prompt.text, [image]
    )
    output = _load_export(folder, state, merged).generate(
        **inputs,
        max_new_tokens=min(TRIAL_TOKENS, state.max_length),
        output_logits=True,
        return_dict_in_generate=True,
    )
    exported = torch.cat(output.logits)
    tokens = output.sequences[0, -len(exported) :]

    features: Any
    ((_, features),) = FeatureReader(folder, state.extractor, state.feature_width).read([[example]])
    previous = torch.nn.functional.pad(FIRST_ID + tokens[None, :-1], (1, 0), value=END)
    (logits,), _ = Decoder(checkpoint, precision="float32").model.cpu()(
        **padded_regions(features),
        reference=previous,
        prev_output_tokens=previous,
        examples=[example] if state.fills_prompt else [],
    )
    # osct bans the model's own end token, and has its logit under `END`.
    expected = torch.where(logits < BANNED_LOGIT / 2, logits[:, END, None], logits)[:, FIRST_ID:]

    error = (exported - expected).norm() / (expected - expected.mean(dim=1, keepdim=True)).norm()
    # The first token may not be the end token, and so need not be the likeliest.
    is_greedy = torch.equal(tokens[1:], exported[1:].argmax(dim=1))
    cause = f"its logits differ by {error:.0%}" if is_greedy else "it does not decode greedily"
    require(
        is_greedy and error <= TOLERANCE,
        f"The export disagrees with osct on a trial image: {cause}. Nothing was written. "
        "Share the model with --format osct, and report this.",
    )


def _load_export(folder: Path, state: TaskState, merged: bool) -> Any:
    import peft

    if merged:
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model, _ = loading.load_recorded(state.extractor)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
