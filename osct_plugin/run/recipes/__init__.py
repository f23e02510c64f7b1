"""Sizes, rates and schedules, as data. `papers/` has the papers' exact settings, as hydra configs."""

from functools import cache
from importlib.resources import files
from typing import Any

import yaml


@cache
def load(name: str) -> dict[str, Any]:
    """A file of this folder, such as "default" or "papers/offpolicy_paper"."""
    return yaml.safe_load(files(__name__).joinpath(f"{name}.yaml").read_text("utf-8"))


def paper_names() -> list[str]:
    names = (file.name for file in files(__name__).joinpath("papers").iterdir())
    return [
        *sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml")),
        "shared/prior_paper",
    ]
