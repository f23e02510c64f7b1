"""One self-contained page of a run's scores, curves and texts."""

import logging
import random
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osct_plugin.errors import UserError, some_of
from osct_plugin.metrics.functions import shown_name
from osct_plugin.metrics.scores import Scorer
from osct_plugin.metrics.tables import number, signatures, span
from osct_plugin.web import plots
from osct_plugin.web.findings import Finding, find_problems
from osct_plugin.web.pages import TEMPLATES, thumbnail
from osct_plugin.web.runs import Comparison, Stage, find_comparisons

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Section:
    """The stages that share their references, scored and judged."""

    comparison: Comparison
    scores: dict[str, dict[str, Any]]
    gains: list[str]
    """A sentence for each RL stage."""
    findings: list[Finding]


@dataclass(frozen=True)
class Report:
    stages: Sequence[Stage]
    sections: list[Section]


def build_report(
    stages: Sequence[Stage], split: str, data: Path | None, metrics: Sequence[str], seed: int
) -> Report:
    sections = []
    for comparison in find_comparisons(stages, split, data):
        scored = Scorer(comparison.references, metrics).score_all(comparison.systems, seed=seed)
        scores = {name: system.scores for name, system in scored.items()}
        gains = [
            f"RL ({stage.name}) changed {split} {name} by {number(name, gain['difference'], '+')} "
            f"(95% interval {span(name, gain['interval'], '+')})."
            for stage in stages
            for name in stage.goals
            if stage.is_rl and (gain := scores.get(stage.name, {}).get("against", {}).get(name))
        ]
        sections.append(Section(comparison, scores, gains, find_problems(stages, comparison, scores)))
    return Report(stages, sections)


def render_report(report: Report, metrics: Sequence[str], gallery: int, seed: int) -> str:
    drawn = [(plot, plots.draw(plot, report.stages)) for plot in plots.PLOTS]
    return TEMPLATES.get_template("report.html").render(
        stages=[stage for stage in report.stages if stage.history],
        metrics=[*map(shown_name, metrics)],
        number=number,
        span=span,
        plots=[(plot, _embedded(svg, "image/svg+xml")) for plot, svg in drawn if svg],
        comparisons=[_section(section, gallery, seed) for section in report.sections],
    )


def _section(section: Section, gallery: int, seed: int) -> dict[str, Any]:
    comparison, scores = section.comparison, section.scores
    images, systems = comparison.references.images, comparison.systems
    shared = [key for key in images if all(key in texts for texts in systems.values())]
    cards, unshown = [], []
    for key in random.Random(seed).sample(shared, min(gallery, len(shared))):
        photo = None
        try:
            photo = _embedded(thumbnail(images[key].images, 360), "image/jpeg")
        except UserError:
            unshown.append(key)
        texts = {name: systems[name].printed(key) for name in systems}
        cards.append({"id": key, "photo": photo, "texts": texts, "references": images[key].references})
    if unshown:
        logger.warning(
            "The gallery has no photo for %s. osct prepare records where they are.", some_of(unshown)
        )
    return {
        "gains": section.gains,
        "findings": section.findings,
        "split": comparison.split,
        "images": len(images),
        "scores": scores,
        "signatures": signatures(scores),
        "cards": cards,
    }


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"
