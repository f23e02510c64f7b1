"""Short forms for the config dataclasses that fairseq turns into flags."""

from dataclasses import field, make_dataclass
from typing import Any


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def with_defaults(config: type, name: str, **defaults: Any) -> type:
    """A subclass of a config with other defaults, and the same help."""
    fields = config.__dataclass_fields__  # type: ignore[attr-defined]
    changed = [(key, fields[key].type, option(new, **fields[key].metadata)) for key, new in defaults.items()]
    return make_dataclass(name, changed, bases=(config,))


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
