"""Self-critical reinforcement learning for image captioners, as a fairseq plugin.

This module loads no torch, so that the `osct` command starts at once. `register` is what fairseq loads.
"""

from typing import TYPE_CHECKING, Any

from osct_plugin.errors import UserError

if TYPE_CHECKING:
    from osct_plugin.inference.model import CaptionModel

__version__ = "0.1.0"
__all__ = ["CaptionModel", "UserError"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "CaptionModel":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from osct_plugin.inference.model import CaptionModel

        return CaptionModel
