"""Signs that a result is poor or cannot be trusted. The terminal and the report show the same ones."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from osct_plugin.metrics import collapse
from osct_plugin.metrics.tables import number
from osct_plugin.web.runs import Comparison, Stage, warm_start_of

FEWEST_PHOTOS, FEWEST_PHOTOS_AT_FULL_SIZE = 1000, 5000
FEWEST_HELD_OUT = 100
MOST_UNKNOWN_SHARE = 0.15


@dataclass(frozen=True)
class Finding:
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}".strip()


def find_problems(
    stages: Sequence[Stage], comparison: Comparison, scores: Mapping[str, Mapping[str, Any]]
) -> list[Finding]:
    """Judge the stages that wrote the comparison's texts."""
    manifest = comparison.data.manifest
    judged = [stage for stage in stages if stage.name in comparison.systems]
    best = best_stage(judged)
    tuned = best.arch == "pretrained" or bool(best.history and best.history.run.get("tuned"))
    found = [
        too_few_photos(manifest.counts["train"]["images"], best.arch, tuned),
        _unknown_words(manifest.counts),
        _same_texts(comparison, best.name),
    ]
    for stage in judged:
        if stage.is_rl and (warm_start := warm_start_of(stage, stages)):
            found.append(_no_gain(stage, warm_start, scores[stage.name]))
        if stage.history and (problem := collapse.find_collapse(stage.history)):
            found.append(Finding(f"{stage.name}: {problem}", collapse.REMEDY))
        found += _warnings_in_training(stage)
    found += _small_splits(manifest.counts, comparison.split)
    found += [Finding(warning, "") for warning in manifest.warnings]
    return [finding for finding in found if finding]


def best_stage(stages: Sequence[Stage]) -> Stage:
    """The best on validation among the RL stages and their warm starts. Of equal scores, the first wins."""
    continued = [warm_start_of(stage, stages) for stage in stages if stage.is_rl]
    targets = [stage for stage in stages if stage.is_rl or stage in continued] or stages
    return max(
        (stage for stage in targets if stage.metric == targets[-1].metric), key=lambda stage: stage.rank
    )


def _warnings_in_training(stage: Stage) -> list[Finding]:
    records = stage.history.records.get("warning", []) if stage.history else []
    messages = dict.fromkeys(record["message"] for record in records)
    return [
        Finding(f"{stage.name}: {message}", "This advice is for its fairseq-train command.")
        for message in messages
    ]


def too_few_photos(photos: int, arch: str, tuned: bool) -> Finding | None:
    if tuned:
        return None
    if photos < FEWEST_PHOTOS:
        return Finding(
            f"{photos:,} photos are too few for a model from scratch.",
            "It needs some thousands. Add photos, or leave out --model and --extractor for a pretrained one.",
        )
    if photos < FEWEST_PHOTOS_AT_FULL_SIZE and arch and not arch.endswith(("_small", "_tiny")):
        return Finding(f"{photos:,} photos are too few for a full-size model.", f"Use --model {arch}_small.")
    return None


def _unknown_words(counts: Mapping[str, Mapping[str, int]]) -> Finding | None:
    held_out = counts.get("valid", {})
    share = held_out.get("unknown_tokens", 0) / (held_out.get("tokens") or 1)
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
