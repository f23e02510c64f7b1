"""Sizes, rates and schedules, as data. `papers/` has the papers' exact settings, as hydra configs."""

from importlib.resources import files
from typing import Any

import yaml


def load(name: str) -> dict[str, Any]:
    """A file of this folder, such as "default" or "papers/offpolicy_paper"."""
    return yaml.safe_load(files(__name__).joinpath(f"{name}.yaml").read_text("utf-8"))
