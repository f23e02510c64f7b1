"""One self-contained page that says whether a run worked, whether to trust it, and where the model fails."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osct_plugin import history
from osct_plugin.errors import UserError
from osct_plugin.metrics.functions import shown_name
from osct_plugin.metrics.names import ALL_METRICS
from osct_plugin.metrics.scores import Scored, Scorer
from osct_plugin.metrics.tables import number, signatures, span
from osct_plugin.web import plots
from osct_plugin.web.findings import Finding, best_stage, find_problems
from osct_plugin.web.gallery import Gallery, make_gallery
from osct_plugin.web.pages import TEMPLATES, embedded
from osct_plugin.web.runs import Comparison, Stage, find_comparisons, warm_start_of


@dataclass(frozen=True)
class Gain:
    """What an RL stage did to one score, beside its own warm start."""

    stage: str
    split: str
    metric: str
    before: float
    after: float
    interval: Sequence[float]

    @property
    def verdict(self) -> str:
        return "raised" if self.interval[0] > 0 else "lowered" if self.interval[1] < 0 else "moved"

    def __str__(self) -> str:
        before, after = number(self.metric, self.before), number(self.metric, self.after)
        change = number(self.metric, self.after - self.before, "+")
        interval = span(self.metric, self.interval, "+")
        doubt = ", which may be luck" if self.verdict == "moved" else ""
        return (
            f"RL ({self.stage}) {self.verdict} {self.split} {self.metric} from {before} to {after} "
            f"({change}, 95% interval {interval}){doubt}."
        )


@dataclass(frozen=True)
class Section:
    """The stages that share their references, scored and judged."""

    comparison: Comparison
    scored: dict[str, Scored]
    gains: list[Gain]
    findings: list[Finding]

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        return {name: system.scores for name, system in self.scored.items()}


@dataclass(frozen=True)
class Report:
    stages: Sequence[Stage]
    sections: list[Section]


def build_report(
    stages: Sequence[Stage], split: str, data: Path | None, metrics: Sequence[str], seed: int
) -> Report:
    baselines = {stage.name: start.name for stage in stages if (start := warm_start_of(stage, stages))}
    sections = []
    for comparison in find_comparisons(stages, split, data):
        if not all(example.references for example in comparison.references.images.values()):
            raise UserError(
                f"The {split} split of {comparison.data.path} has no references. Give --split valid."
            )
        scorer = Scorer(comparison.references, dict.fromkeys(["CIDEr", *metrics]))
        scored = scorer.score_all(comparison.systems, seed=seed, baselines=baselines)
        scores = {name: system.scores for name, system in scored.items()}
        gains = [gain for stage in stages if stage.is_rl for gain in _gains(stage, split, scores)]
        findings = find_problems(stages, comparison, scores) if scores else []
        sections.append(Section(comparison, scored, gains, findings))
    return Report(stages, sections)


def _gains(stage: Stage, split: str, scores: Mapping[str, Any]) -> list[Gain]:
    against = scores.get(stage.name, {}).get("against", {})
    return [
        Gain(
            stage.name,
            split,
            name,
            scores[against["system"]][name],
            scores[stage.name][name],
            against[name]["interval"],
        )
        for name in stage.goals
        if name in against
    ]


def render_report(report: Report, metrics: Sequence[str], gallery: int, seed: int) -> str:
    stages = report.stages
    drawn = [(plot, plots.draw(plot, stages)) for plot in plots.PLOTS]
    names = [shown_name(metric) for metric in metrics]
    # The reader's own metrics come straight after CIDEr, where a phone still shows them.
    columns = dict.fromkeys(["CIDEr", *(name for name in names if name not in ALL_METRICS), *names])
    files = [
        path
        for stage in stages
        for path in (stage.folder / history.FILE, *stage.folder.glob("generate-*.txt"))
    ]
    return TEMPLATES.get_template("report.html").render(
        title=", ".join(
            dict.fromkeys(stage.folder.parent.name if len(stages) > 1 else stage.name for stage in stages)
        ),
        date=datetime.date.fromtimestamp(max(path.stat().st_mtime for path in files if path.exists())),
        stages=stages,
        sections=[(section, _gallery(section, stages, gallery, seed)) for section in report.sections],
        columns=list(columns),
        plots=[(plot, embedded(svg, "image/svg+xml")) for plot, svg in drawn if svg],
        line_style=plots.line_style,
        number=number,
        span=span,
        signatures=signatures,
    )


def _gallery(section: Section, stages: Sequence[Stage], size: int, seed: int) -> Gallery | None:
    scored = [stage for stage in stages if stage.name in section.scored]
    if not scored:
        return None
    rl_stages = [stage for stage in scored if stage.is_rl]
    stage = max(rl_stages, key=lambda one: one.rank) if rl_stages else best_stage(scored)
    warm_start = warm_start_of(stage, scored)
    shown = [warm_start.name, stage.name] if warm_start else [stage.name]
    return make_gallery(section.comparison, section.scored, shown, size, seed)
