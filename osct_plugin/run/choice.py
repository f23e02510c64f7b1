"""Which kind of model a command is about, by what the user has said."""

from pathlib import Path
from typing import Any

from osct_plugin.data.options import DataOptions
from osct_plugin.errors import require
from osct_plugin.run import pretrained, recipes
from osct_plugin.run.earlier_model import EarlierModel
from osct_plugin.run.kind import Kind
from osct_plugin.run.pretrained import Pretrained
from osct_plugin.run.scratch import TARGETS, Scratch, split_size
from osct_plugin.vision.captioners import is_captioner
from osct_plugin.vision.origins import commit_to_load, located


def choose_kind(
    options: DataOptions,
    features: dict[str, Any] | None = None,
    model: str | None = None,
    earlier: EarlierModel | None = None,
    is_open: bool = False,
) -> Kind:
    """Take what the user has named, or else what the features were made for, or else the usual.

    Args:
        features: their extractor's identity, if they exist already.
        is_open: whether a pretrained captioner is the usual, until `weighing` has seen the data.
    """
    if earlier:
        model = _model_of(earlier, model)
    if model and "/" not in model and not Path(model, "config.json").exists():
        return Scratch(model, earlier)
    if features is not None:
        features = located(features)
        made_by = features["name"] if features.get("captioner") and not options.vocabulary else None
        require(
            not model or _is_same(model, made_by),
            f"--model {model} needs its own features. Name the captions and photos as SOURCE.",
        )
        return (
            Pretrained(made_by, earlier, commit_to_load(made_by, features.get("revision")))
            if made_by
            else Scratch()
        )
    if model:
        return Pretrained(
            model, earlier, commit_to_load(model, earlier.extractor["revision"] if earlier else None)
        )
    if options.extractor and not options.vocabulary and is_captioner(options.extractor, options.image_size):
        return Pretrained(options.extractor)
    of_scratch = ("extractor", "vocabulary", "image_size", "grid", "pooling", "regions")
    if is_open and not any(getattr(options, name) for name in of_scratch):
        return Pretrained(recipes.load("pretrained")["model"], is_chosen=True)
    return Scratch()


def _model_of(earlier: EarlierModel, asked: str | None) -> str:
    if earlier.arch == pretrained.ARCH:
        model = earlier.extractor["name"]
        agrees = _is_same(asked or model, model)
    else:
        family, size = split_size(earlier.arch)
        require(
            family in TARGETS,
            f"--from {earlier.path} is a {family}, which cannot be tuned. Name a captioner.",
        )
        model = f"{family}_{size or 'full'}"
        agrees = asked in (None, family, model)
    require(agrees, f"--from {earlier.path} is a {model}, and cannot become a {asked}. Leave out --model.")
    return model


def _is_same(name: str, other: str | None) -> bool:
    return other is not None and Path(name).resolve() == Path(other).resolve()
