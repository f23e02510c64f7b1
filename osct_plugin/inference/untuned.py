"""A pretrained captioner's name, in the place of a checkpoint."""

import re
from pathlib import Path
from typing import Any

from osct_plugin.models.pretrained import PretrainedConfig
from osct_plugin.text.segmenters import ENGLISH
from osct_plugin.text.subwords import SubwordVocabulary
from osct_plugin.vision import captioners

PROMPT = "prompt.txt"
"""In an exported folder: what its model was tuned to answer."""
MAX_LENGTH = 200


def names_captioner(name: str) -> bool:
    """Whether it is a model's folder, or a name on the hub rather than a mistyped path."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").is_file()
    return (
        bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and path.suffix != ".pt" and not path.parent.exists()
    )


def untuned_checkpoint(name: str, prompt: str | None) -> dict[str, Any]:
    """One without weights, since a new adapter changes nothing."""
    identity = captioners.new_identity(name)
    identity["end_token"] = captioners.end_token(captioners.load_model(name), captioners.load_processor(name))
    vocabulary, own = SubwordVocabulary(captioners.answer_tokenizer(name)), Path(name, PROMPT)
    prompt = prompt or (own.read_text("utf-8") if own.is_file() else PretrainedConfig.prompt)
    return {
        "cfg": {"model": {"_name": "pretrained", "prompt": prompt, "lora_rank": 1}},
        "model": None,
        "task_state": {
            "vocabulary": vocabulary.symbols,
            "subwords": vocabulary.subwords,
            "tokeniser": ENGLISH.name,
            "extractor": identity,
            "feature_width": captioners.load_config(name).text_config.hidden_size,
            "max_length": MAX_LENGTH,
        },
    }
