"""Features that other codebases extracted. They are indexed first, and then read one image at a time."""

from osct_plugin.data.importers.entry import Entry
from osct_plugin.data.importers.sources import (
    imported_features,
    index_features,
    match_entries,
    prepared_among,
)

__all__ = ["Entry", "imported_features", "index_features", "match_entries", "prepared_among"]
