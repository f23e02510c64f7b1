"""Parquet, as Hugging Face datasets download, with the photos inside or beside it."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from osct_plugin.sources.captions.columns import read_records
from osct_plugin.sources.captions.embedded import parquet_records, photo_digest, with_photos
from osct_plugin.sources.captions.layout import Record
from osct_plugin.sources.captions.record import Columns, Row


def read_parquet(path: Path, chosen: Columns) -> Iterator[Row]:
    own_names: dict[str, str] = {}

    def name_photo(content: bytes, own_name: str | None) -> str:
        digest = photo_digest(content)
        own_names.setdefault(digest, own_name or digest)
        return f"{path.absolute()}#{digest}"

    records = [
        # Dates and other such values become text, as in JSON.
        Record(f"{path}, row {number}", json.loads(json.dumps(with_photos(record, name_photo), default=str)))
        for number, record in enumerate(parquet_records(path), start=1)
    ]
    # Datasets often give many photos one name, such as image.jpg.
    uses = Counter(own_names.values())
    ids = {digest: own for digest, own in own_names.items() if uses[own] == 1}
    for row in read_records(records, str(path), chosen):
        yield row._replace(id="+".join(ids.get(name, name) for name in row.id.split("+")))
