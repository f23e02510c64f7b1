"""The options that decide a DATA folder, which `osct prepare` and `osct train` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from osct_plugin.options import AnyPath, Flag, positive
from osct_plugin.sources.options import LANGUAGE, CaptionOptions

FOR_PHOTOS = ("image_size", "grid", "pooling", "regions", "extractor_precision")
"""The extractor's settings."""
_of_text, _of_features = partial(Flag, group="captions"), partial(Flag, group="features")


def _pixels(text: str) -> int | str:
    return text if text == "native" else positive(text)


@dataclass(frozen=True, kw_only=True)
class DataOptions(CaptionOptions):
    """`None` leaves the choice to osct."""

    images: Annotated[
        AnyPath | None, Flag("where the photos are (default: anywhere below SOURCE)", "DIR", Path)
    ] = None
    skip_missing: Annotated[bool, Flag("leave out images without a readable photo or features")] = False
    seed: Annotated[int, Flag("for all that is drawn at random (default: 1)", parse=int)] = 1

    group_column: Annotated[
        str | None, _of_text("such as a patient's id: its images are drawn into one split", "NAME")
    ] = None
    language: Annotated[str | None, LANGUAGE] = None
    vocabulary: Annotated[
        AnyPath | None, _of_text("subwords (the default), words, or a checkpoint whose own to use", "KIND")
    ] = None
    no_restval: Annotated[bool, _of_text("leave Karpathy's restval images out of training")] = False
    min_count: Annotated[
        int | None,
        _of_text("rarer words are in pieces, or unknown (default: by the amount of text)", "N", positive),
    ] = None
    max_length: Annotated[
        int | None, _of_text("in tokens (default: fits 99.5% of the references)", "N", positive)
    ] = None
    join_captions: Annotated[bool, _of_text("join an image's captions into one long reference")] = False

    extractor: Annotated[
        str | None,
        _of_features(
            "a Hugging Face vision model, detector or captioner, or 'patches' for raw pixels "
            "(default: SigLIP 2); with --features, your name for what made them",
            "NAME",
        ),
    ] = None
    image_size: Annotated[
        int | str | None,
        _of_features(
            "squeeze photos to this square, or 'native' to keep their size (default: the extractor's own)",
            "PIXELS",
            _pixels,
        ),
    ] = None
    grid: Annotated[int | None, _of_features("keep N x N regions (default: 3)", "N", positive)] = None
    pooling: Annotated[
        str | None,
        _of_features(
            "within a cell of the grid; summary is mean, after SigLIP's own vector (default: mean)",
            choices=("mean", "max", "summary"),
        ),
    ] = None
    regions: Annotated[
        int | None, _of_features("keep a detector's N surest regions (default: 50)", "N", positive)
    ] = None
    extractor_precision: Annotated[
        str | None, _of_features("auto is bfloat16 where the hardware has it", choices=("float32", "auto"))
    ] = None
    features: Annotated[
        Sequence[AnyPath] | AnyPath | None,
        _of_features(
            "import TSV, NumPy or HDF5 files or folders, or reuse a DATA folder's", "PATH", Path, many=True
        ),
    ] = None
    feature_lists: Annotated[
        Sequence[AnyPath] | AnyPath | None,
        _of_features("each DenseCap file's list of paths", "FILE", Path, many=True),
    ] = None


@dataclass(frozen=True)
class PrepareOptions(DataOptions):
    source: Annotated[
        AnyPath, Flag("a caption file or dataset folder, in any format", "SOURCE", Path, positional=True)
    ]
    out: Annotated[AnyPath, Flag("the folder to write", "DATA", Path)]
