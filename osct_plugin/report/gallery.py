"""The texts that are worth a reader's eye: the worst, the best, and those that RL changed most."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import cycle

from osct_plugin.data.digests import has_own_photos
from osct_plugin.errors import UserError
from osct_plugin.metrics.scores import Scored
from osct_plugin.notices import warn_counted
from osct_plugin.pages import embedded, thumbnail
from osct_plugin.run.results import Results
from osct_plugin.sources.example import Example


@dataclass(frozen=True)
class Card:
    example: Example
    photo: str | None
    texts: list[tuple[str, str, float | None]]
    """Each shown stage's name, its text and that text's CIDEr."""


@dataclass(frozen=True)
class Gallery:
    stage: str
    groups: dict[str, list[Card]]
    texts: int
    duplicates: int
    """Texts that are not the first of their kind."""
    commonest: list[tuple[str, int]]


def make_gallery(results: Results, size: int, seed: int) -> Gallery | None:
    stages = results.before_and_after()
    if not (stages and results.references):
        return None
    shown = [stage.name for stage in stages]
    ciders = {name: _cider_by_id(results.scored[name]) for name in shown}
    before, after = ciders[shown[-2:][0]], ciders[shown[-1]]
    keys = [key for key in after if all(key in own for own in ciders.values())]
    # Many texts score 0, and the seed chooses among them.
    random.Random(seed).shuffle(keys)
    orders = {"Worst texts": sorted(keys, key=lambda key: after[key] or 0)}
    if len(shown) > 1 and stages[-1].role == "rl":
        orders["Most changed by RL"] = sorted(
            keys, key=lambda key: -abs((after[key] or 0) - (before[key] or 0))
        )
    orders["Best texts"] = orders["Worst texts"][::-1]
    chosen: dict[str, str] = {}
    for _, title in zip(range(min(size, len(keys))), cycle(orders)):
        chosen[next(key for key in orders[title] if key not in chosen)] = title

    groups: dict[str, list[Card]] = {title: [] for title in orders}
    for key, title in chosen.items():
        example = results.references.images[key]
        texts = [(one.label, results.texts[one.name].printed(key), ciders[one.name][key]) for one in stages]
        groups[title].append(Card(example, _photo(example), texts))
    unshown = [card.example.id for cards in groups.values() for card in cards if not card.photo]
    warn_counted("The gallery has no photo for COUNT image(s). osct prepare records where they are", unshown)

    system = results.texts[shown[-1]]
    counts = Counter(map(system.printed, system))
    commonest = [(text, count) for text, count in counts.most_common(3) if count > 1]
    return Gallery(stages[-1].label, groups, len(system), len(system) - len(counts), commonest)


def _cider_by_id(scored: Scored) -> dict[str, float | None]:
    if "CIDEr" not in scored.statistics:
        return dict.fromkeys(scored.ids)
    return dict(zip(scored.ids, scored.statistics["CIDEr"].by_image.tolist(), strict=True))


def _photo(example: Example) -> str | None:
    try:
        return embedded(thumbnail(example.images, 360), "image/jpeg") if has_own_photos(example) else None
    except UserError:
        return None
