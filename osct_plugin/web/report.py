"""One self-contained page of a run's scores, curves and texts."""

import logging
import random
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from osct_plugin.data.readable import readable
from osct_plugin.errors import UserError, some_of
from osct_plugin.metrics.scores import Scorer
from osct_plugin.metrics.tables import signatures
from osct_plugin.web import plots
from osct_plugin.web.pages import TEMPLATES, thumbnail
from osct_plugin.web.runs import Comparison, Stage

logger = logging.getLogger(__name__)


def render_report(
    stages: Sequence[Stage],
    comparisons: Sequence[Comparison],
    metrics: Sequence[str],
    gallery: int,
    seed: int,
) -> str:
    drawn = [(plot, plots.draw(plot, stages)) for plot in plots.PLOTS]
    return TEMPLATES.get_template("report.html").render(
        stages=[stage for stage in stages if stage.history],
        metrics=metrics,
        plots=[(plot, _embedded(svg, "image/svg+xml")) for plot, svg in drawn if svg],
        comparisons=[_section(comparison, metrics, gallery, seed) for comparison in comparisons],
    )


def _section(comparison: Comparison, metrics: Sequence[str], gallery: int, seed: int) -> dict[str, Any]:
    images, systems = comparison.references.images, comparison.systems
    scored = Scorer(comparison.references, metrics).score_all(systems, seed=seed)
    shared = [key for key in images if all(key in texts for texts in systems.values())]
    cards, unshown = [], []
    for key in random.Random(seed).sample(shared, min(gallery, len(shared))):
        photo = None
        try:
            photo = _embedded(thumbnail(Path(images[key].file or ""), 360), "image/jpeg")
        except UserError:
            unshown.append(key)
        texts = {name: readable(systems[name][key]) for name in systems}
        cards.append({"id": key, "photo": photo, "texts": texts, "references": images[key].references})
    if unshown:
        logger.warning(
            "The gallery has no photo for %s. osct prepare records where they are.", some_of(unshown)
        )
    scores = {name: system.scores for name, system in scored.items()}
    return {
        "split": comparison.split,
        "images": len(images),
        "scores": scores,
        "signatures": signatures(scores),
        "cards": cards,
    }


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"
