"""The texts that are worth a reader's eye: the worst, the best, and those that RL changed most."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from osct_plugin.errors import UserError
from osct_plugin.metrics.scores import Scored
from osct_plugin.notices import warn_counted
from osct_plugin.sources.example import Example
from osct_plugin.web.pages import embedded, thumbnail
from osct_plugin.web.runs import Comparison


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


def make_gallery(
    comparison: Comparison, scored: Mapping[str, Scored], shown: Sequence[str], size: int, seed: int
) -> Gallery:
    """`shown` names the stage to rank by, after its warm start if it has one."""
    ciders = {name: _cider_by_id(scored[name]) for name in shown}
    before, after = ciders[shown[0]], ciders[shown[-1]]
    keys = [key for key in after if key in before]
    # Many texts score 0, and the seed chooses among them.
    random.Random(seed).shuffle(keys)
    orders = {"Worst texts": sorted(keys, key=lambda key: after[key] or 0)}
    if len(shown) > 1:
        orders["Most changed by RL"] = sorted(
            keys, key=lambda key: -abs((after[key] or 0) - (before[key] or 0))
        )
    orders["Best texts"] = orders["Worst texts"][::-1]
    chosen: dict[str, str] = {}
    for _, title in zip(range(min(size, len(keys))), cycle(orders)):
        chosen[next(key for key in orders[title] if key not in chosen)] = title

    groups: dict[str, list[Card]] = {title: [] for title in orders}
    for key, title in chosen.items():
        example = comparison.references.images[key]
        texts = [(name, comparison.systems[name].printed(key), ciders[name][key]) for name in shown]
        groups[title].append(Card(example, _photo(example), texts))
    unshown = [card.example.id for cards in groups.values() for card in cards if not card.photo]
    warn_counted("The gallery has no photo for COUNT image(s). osct prepare records where they are", unshown)

    system = comparison.systems[shown[-1]]
    counts = Counter(map(system.printed, system))
    commonest = [(text, count) for text, count in counts.most_common(3) if count > 1]
    return Gallery(shown[-1], groups, len(system), len(system) - len(counts), commonest)


def _cider_by_id(scored: Scored) -> dict[str, float | None]:
    if "CIDEr" not in scored.statistics:
        return dict.fromkeys(scored.ids)
    return dict(zip(scored.ids, scored.statistics["CIDEr"].by_image.tolist(), strict=True))


def _photo(example: Example) -> str | None:
    try:
        return embedded(thumbnail(example.images, 360), "image/jpeg")
    except UserError:
        return None
