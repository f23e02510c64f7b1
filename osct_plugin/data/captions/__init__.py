"""Caption files and dataset folders, in any known format, as a list of `CaptionedImage`."""

from osct_plugin.data.captions.record import SPLITS, CaptionedImage, Columns, split_named
from osct_plugin.data.captions.sources import read_captions

__all__ = ["SPLITS", "CaptionedImage", "Columns", "read_captions", "split_named"]
