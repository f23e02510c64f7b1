"""One self-contained page that says whether a run worked, whether to trust it, and where the model fails."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from osct_plugin.files import replacing, write_text
from osct_plugin.metrics.names import METRICS, QUICK_METRICS
from osct_plugin.metrics.tables import number, signatures, span, table
from osct_plugin.pages import TEMPLATES, embedded
from osct_plugin.report import GALLERY, plots
from osct_plugin.report.gallery import make_gallery
from osct_plugin.run.comparison import KEY
from osct_plugin.run.record import REPORT, RESULTS, VARIANT_FILES
from osct_plugin.run.results import Results
from osct_plugin.run.trained import Trained

_IN_PERCENT = ("bad_endings", "novelty", "repeated_trigrams")


@dataclass(frozen=True)
class Curves:
    """The plots of the runs that have the same data."""

    runs: str
    last: Results
    """The run that they are shown under."""
    names: list[str]
    plots: list[tuple[plots.Plot, str]]


def write_outputs(run: Path, results: Results, seed: int) -> None:
    """What `osct train` leaves beside model.pt."""
    write_text(run / RESULTS, json.dumps(results.as_json(), indent=2) + "\n")
    # The other usual scores would crowd the page.
    shown = [
        name
        for name in results.metrics
        if name not in METRICS or name in (*QUICK_METRICS, *results.stages[-1].goals)
    ]
    write_text(run / REPORT, render_report([replace(results, metrics=shown)], GALLERY, seed))
    if comparison := results.comparison:
        rows = [[*row.values(), comparison.flags.get(row["variant"], "")] for row in comparison.rows]
        text = table([*comparison.rows[0], "flags that differ"], rows, "markdown")
        markdown, figures, plot = (run / name for name in VARIANT_FILES)
        write_text(markdown, f"{text}\n\nScores are on the {results.split} split. {KEY}\n")
        write_text(figures, json.dumps(comparison.figures, indent=2) + "\n")
        with replacing(plot) as unfinished:
            unfinished.write_bytes(plots.draw_race(comparison.curves, comparison.raced))
    else:
        for name in VARIANT_FILES:
            (run / name).unlink(missing_ok=True)


def render_report(runs: Sequence[Results], gallery: int, seed: int) -> str:
    folders = [
        folder for run in runs for stage in run.stages for folder in (stage.folder, *stage.folder.glob("*"))
    ]
    changed = max((path.stat().st_mtime for path in folders if path.exists()), default=None)
    return TEMPLATES.get_template("report.html").render(
        title=", ".join(run.name for run in runs),
        date=datetime.date.fromtimestamp(changed) if changed else datetime.date.today(),
        runs=[
            (run, {name: _heading(name) for name in run.metrics}, make_gallery(run, gallery, seed))
            for run in runs
        ],
        curves=_curves(runs),
        variants_key=KEY,
        line_style=plots.line_style,
        number=number,
        span=span,
        signatures=signatures,
    )


def _heading(metric: str) -> str:
    return f"{metric.replace('_', ' ')}, %" if metric in _IN_PERCENT else metric


def _curves(runs: Sequence[Results]) -> list[Curves]:
    alike: dict[object, list[Results]] = {}
    for run in runs:
        digests = run.data.digests(with_features=False) if run.data and len(runs) > 1 else {"": run.name}
        alike.setdefault(tuple(value for name, value in digests.items() if name != "vocabulary"), []).append(
            run
        )
    found = []
    for group in alike.values():
        lines: dict[str, list[Trained]] = {}
        for run in group:
            for stage in run.stages:
                if any(stage.past.records.values()):
                    prefix = f"{run.name}: " * (len(runs) > 1)
                    lines.setdefault(prefix + (stage.variant or stage.label), []).append(stage)
        drawn = [
            (plot, embedded(svg, "image/svg+xml")) for plot in plots.PLOTS if (svg := plots.draw(plot, lines))
        ]
        if drawn:
            found.append(Curves(" and ".join(run.name for run in group), group[-1], [*lines], drawn))
    return found
