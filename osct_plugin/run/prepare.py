"""`osct prepare`, which writes the DATA folder that `osct train` would for the same kind of model."""

from dataclasses import replace
from pathlib import Path

from osct_plugin.data import staging
from osct_plugin.data.options import DataOptions, PrepareOptions
from osct_plugin.data.source import Prepared, Source
from osct_plugin.files import DATA_FILES, check_outputs, note_input
from osct_plugin.run.choice import choose_kind
from osct_plugin.run.earlier_model import EarlierModel
from osct_plugin.run.kind import Kind
from osct_plugin.run.stages import Machine


def prepare_folder(options: PrepareOptions) -> Prepared:
    path, out = Path(options.source), Path(options.out)
    staging.check_destination(out)
    # Taking features from the folder's earlier version loses nothing. Taking captions from it would.
    note_input(path)
    check_outputs(*(out / name for name in DATA_FILES), is_own=lambda file: True)
    earlier = EarlierModel.of_vocabulary(options)
    source = Source(path, options, earlier.trained_on if earlier else frozenset())
    kind = choose_kind(options, source.imported.identity if source.imported else None)
    settled = with_features(options, kind, source, Machine.here())
    return source.write(out, kind.vocabulary(source, options), settled)


def with_features(options: DataOptions, kind: Kind, source: Source, machine: Machine) -> DataOptions:
    """Settle the extractor, where the user has left it open."""
    usual = {} if source.imported else kind.features(options, len(source.images), machine)
    return replace(options, **{name: value for name, value in usual.items() if not getattr(options, name)})
