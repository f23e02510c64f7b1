"""`osct prepare`, which writes the DATA folder that `osct train` would for the same kind of model."""

from pathlib import Path

from osct_plugin.data import staging
from osct_plugin.data.options import PrepareOptions
from osct_plugin.data.source import Prepared, Source
from osct_plugin.files import DATA_FILES, check_outputs, note_input
from osct_plugin.options import paths_of
from osct_plugin.run.choice import choose_kind
from osct_plugin.run.earlier_model import EarlierModel
from osct_plugin.run.stages import Machine


def prepare_folder(options: PrepareOptions) -> Prepared:
    paths, out = paths_of(options.source), Path(options.out)
    staging.check_destination(out)
    # Taking features from the folder's earlier version loses nothing. Taking captions from it would.
    for path in paths:
        note_input(path)
    check_outputs(*(out / name for name in DATA_FILES), is_own=lambda file: True)
    earlier = EarlierModel.of_vocabulary(options)
    source = Source(paths, options, earlier.trained_on if earlier else frozenset())
    kind = choose_kind(options, source.identity)
    extractor = kind.extractor(options, len(source.images), Machine.here())
    return source.write(out, kind.vocabulary(source, options), extractor, most={})
