"""Signs that a result is poor or cannot be trusted. The terminal and the report show the same ones."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from osct_plugin.metrics import collapse
from osct_plugin.metrics.tables import number
from osct_plugin.web.runs import Comparison, Stage

FEWEST_PHOTOS, FEWEST_PHOTOS_AT_FULL_SIZE = 1000, 5000
FEWEST_HELD_OUT = 100
MOST_UNKNOWN_SHARE = 0.15


@dataclass(frozen=True)
class Finding:
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


def find_problems(
    stages: Sequence[Stage], comparison: Comparison, scores: Mapping[str, Mapping[str, Any]]
) -> list[Finding]:
    """Judge the stages that wrote the comparison's texts. The first is the warm start."""
    counts = comparison.data.manifest.counts
    warm_start, *others = [stage for stage in stages if stage.name in comparison.systems]
    rl_stages = [stage for stage in others if stage.is_rl]
    best = max([warm_start, *rl_stages], key=lambda stage: stage.rank)
    tuned = bool(warm_start.history and warm_start.history.run.get("tuned"))
    collapses = [collapse.find_collapse(stage.history) for stage in rl_stages if stage.history]
    found = [
        too_few_photos(counts["train"]["images"], warm_start.arch, tuned),
        _unknown_words(counts),
        _same_texts(comparison, best.name),
        *(_no_gain(stage, warm_start, scores[stage.name]) for stage in rl_stages),
        *(Finding(problem, collapse.REMEDY) for problem in collapses if problem),
        *_small_splits(counts, comparison.split),
    ]
    return [finding for finding in found if finding]


def too_few_photos(photos: int, arch: str, tuned: bool) -> Finding | None:
    if tuned:
        return None
    if photos < FEWEST_PHOTOS:
        return Finding(
            f"{photos:,} photos are too few for a model from scratch.",
            "It needs some thousands. Add photos, or tune a trained model with --from.",
        )
    if photos < FEWEST_PHOTOS_AT_FULL_SIZE and arch and not arch.endswith(("_small", "_tiny")):
        return Finding(f"{photos:,} photos are too few for a full-size model.", f"Use --model {arch}_small.")
    return None


def _unknown_words(counts: Mapping[str, Mapping[str, int]]) -> Finding | None:
    held_out = counts.get("valid", {})
    share = held_out.get("unknown_tokens", 0) / held_out.get("tokens", 1)
    if share <= MOST_UNKNOWN_SHARE:
        return None
    return Finding(
        f"{share:.0%} of the validation references' words are unknown to the model, which cannot write them.",
        "Train again with --vocabulary subwords.",
    )


def _same_texts(comparison: Comparison, name: str) -> Finding | None:
    texts = comparison.systems[name]
    written = Counter(texts.values())
    # Labels such as "no finding" repeat in the references too, and are right to.
    references = {comparison.references.images[key].references[0] for key in texts}
    if len(written) > len(references) / 2:
        return None
    return Finding(
        f"{name} writes the same text for many photos: it has {len(written):,} different texts for "
        f"{len(texts):,}, and the commonest serves {max(written.values()):,}.",
        "It makes little use of the photos. Add photos, or train for longer with --effort or --minutes.",
    )


def _no_gain(stage: Stage, warm_start: Stage, scores: Mapping[str, Any]) -> Finding | None:
    after, before = stage.best_validation, warm_start.best_validation
    if after is not None and before is not None and after <= before and stage.metric == warm_start.metric:
        return Finding(
            f"RL ({stage.name}) did no better than the warm start on validation: "
            f"{number(stage.metric, after)} against {number(stage.metric, before)}.",
            "Use the warm start. RL needs more photos, or more time with --effort or --minutes.",
        )
    gains = [scores["against"][name] for name in stage.goals if name in scores.get("against", {})]
    if gains and all(gain["interval"][0] <= 0 for gain in gains):
        return Finding(
            f"RL ({stage.name}) is no better than the warm start beyond the noise of these test photos.",
            "Add test photos to tell, or train for longer with --effort or --minutes.",
        )
    return None


def _small_splits(counts: Mapping[str, Mapping[str, int]], scored_split: str) -> Iterator[Finding]:
    sizes = {split: counts[split]["images"] for split in ("valid", scored_split) if split in counts}
    small = [f"the {split} split has {size}" for split, size in sizes.items() if size < FEWEST_HELD_OUT]
    if small:
        yield Finding(
            f"The splits are too small to tell models apart: {' and '.join(small)} photos.",
            f"Give each at least {FEWEST_HELD_OUT}, with more photos or a split column.",
        )
