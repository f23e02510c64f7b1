"""One call of `osct caption`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osct_plugin.bulk.inputs import Inputs, Item
from osct_plugin.bulk.options import CaptionOptions
from osct_plugin.bulk.output import Output
from osct_plugin.bulk.sidecars import check_sidecars, has_sidecar, write_sidecar
from osct_plugin.errors import UserError
from osct_plugin.files import locked
from osct_plugin.inference.judging import Caption
from osct_plugin.inference.model import CaptionModel, Search
from osct_plugin.options import flag_of
from osct_plugin.progress import progress_bar
from osct_plugin.rewards.spec import parse_rerank
from osct_plugin.tasks.generation import DEFAULT_BEAM

logger = logging.getLogger(__name__)

Found = dict[int, list[Caption] | UserError]
"""Each example's texts, or why it has none, by its place among the inputs."""


@dataclass(frozen=True)
class Written:
    """How many examples there were of each kind."""

    captioned: int
    kept: int
    """They had a text already."""
    failed: int


class Captioning:
    def __init__(self, options: CaptionOptions, scratch: Path) -> None:
        self._options, beam = options, options.beam or max(DEFAULT_BEAM, options.nbest)
        rerank, no_repeat = parse_rerank(options.rerank), options.no_repeat_ngram_size or 0
        self._search = Search(options.nbest, beam, no_repeat, rerank, doubt=bool(options.out))
        self._model = CaptionModel(
            options.model,
            extractor=options.extractor,
            decoding="beam" if options.beam else options.decoding,
            prompt=options.prompt,
            precision=options.precision,
            **options.prior_settings,
        )
        unpacked = Path(f"{options.out}.photos") if options.out else scratch
        self.inputs = Inputs(options, self._model.takes_photos, unpacked)
        self._items = self.inputs.items
        self._model.check_fields(self._items, "Give the photos as a table that has it.")
        self._shard = range(options.shard_id, len(self._items), options.num_shards)
        if options.sidecars:
            check_sidecars(self._items)
            if any(Path(item.images[0]).parent == unpacked.absolute() for item in self._items):
                raise UserError("--sidecars needs photos that are files, and these are inside their table.")

    def texts(self) -> Iterator[tuple[Item, list[Caption] | UserError]]:
        for batch in self._batches(self._shard):
            yield from ((self._items[place], found) for place, found in batch.items())

    def write(self) -> Written:
        """To --out and to sidecars, for the examples that have no text there yet."""
        options, items, shard = self._options, self._items, self._shard
        path = Path(options.out) if options.out else None
        output = (
            Output(path, self.inputs, self._model.digest, self._settings(), options.encoding)
            if path
            else None
        )
        lock = path and path.with_name(f".{path.name}.shard-{options.shard_id}")
        with (
            locked(lock, f"Another command is captioning into {path}. Wait for it.")
            if lock
            else nullcontext()
        ):
            # What a person has checked is better than anything that the model would write.
            checked = {place: text for place in shard if (text := items[place].checked_text)}
            if output:
                output.put({place: output.row(items[place], text) for place, text in checked.items()})
                # Failed photos are tried again last, so the others keep the batches of an unbroken run.
                todo = [place for place in shard if place not in output.written]
                todo += [place for place in shard if place in output.failed]
            else:
                todo = [place for place in shard if place not in checked and not has_sidecar(items[place])]
            if options.sidecars:
                for place, text in (output.texts() if output else checked).items():
                    if place in shard:
                        write_sidecar(items[place], text)
            failed = sum(self._save(batch, output) for batch in self._batches(todo))
            if output:
                output.finish()
        return Written(len(todo) - failed, len(shard) - len(todo), failed + self.inputs.faults)

    def _save(self, batch: Found, output: Output | None) -> int:
        """Gives how many of them have failed."""
        rows = {}
        for place, found in batch.items():
            item = self._items[place]
            if isinstance(found, UserError):
                logger.error("%s", found)
                rows[place] = output.row(item, "", error=str(found)) if output else {}
            else:
                rows[place] = output.row(item, found[0].text, found[0].doubt) if output else {}
                if self._options.sidecars:
                    write_sidecar(item, found[0].text)
        if output:
            output.put(rows)
        return sum(isinstance(found, UserError) for found in batch.values())

    def _batches(self, places: Sequence[int]) -> Iterator[Found]:
        examples, coming = (self._items[place].example for place in places), iter(places)
        with progress_bar("Captions", len(self._shard), len(self._shard) - len(places), delay=2) as bar:
            for batch in self._model.batches(examples, self._search):
                with bar.external_write_mode():
                    yield {next(coming): found for found in batch}
                bar.update(len(batch))

    def _settings(self) -> dict[str, Any]:
        options, terms = self._options, self._search.rerank
        settings = {name: getattr(options, name) for name in ("decoding", "no_repeat_ngram_size")}
        settings |= options.prior_settings | {"beam": self._search.beam}
        settings["prior_path"] = options.prior_path and Path(options.prior_path).name
        settings["rerank"] = [[one.name, one.weight, one.function and one.function.digest] for one in terms]
        return {flag_of(name): value for name, value in settings.items() if value}
