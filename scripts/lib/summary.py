"""Print an experiment's table, and write it as TITLE.md and TITLE.json, with its plot as TITLE.png."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from curves import PLOTS, write_plot
from tabulate import tabulate
from trials import Trials, gains, read_trials

from osct_plugin.files import write_text
from osct_plugin.metrics.readability import listed

COLUMNS = ("minutes", "novelty", "repeated_trigrams", "commonest_endings", "weight", "allowed_words")
FORMATS = {"updates": ",.0f", "allowed_words": ",.0f", "weight": ".2g"}
KEY = "Scores are of greedy test texts. ± is the standard deviation over seeds. Intervals are over images."


def cell(seeds: Sequence[Mapping[str, Any]], name: str, stripped: bool) -> str:
    values = [figures[name] for figures in seeds]
    if None in values:
        return ""
    if name == "commonest_endings":
        return "; ".join(filter(None, map(listed, values)))
    text = format(mean(values), FORMATS.get(name, ".1f"))
    if name.endswith("CIDEr") and len(values) > 1:
        text += f" ± {stdev(values):.1f}"
    if stripped and name in seeds[0]["stripped"]:
        text += f" / {mean(figures['stripped'][name] for figures in seeds):.1f}"
    return text


def table(trials: Trials, over: str, columns: Sequence[str], stripped: bool) -> str:
    lines, gained = [], gains(trials, over)
    for row, seeds in trials.items():
        figures, line = [trial.figures for trial in seeds], {"run": row, "seeds": str(len(seeds))}
        line |= {name: cell(figures, name, stripped) for name in ("updates", "valid CIDEr", "CIDEr")}
        gain = gained.get(row)
        line[f"less {over} (95%)"] = (
            "{:+.1f} ({:+.1f} to {:+.1f})".format(gain["difference"], *gain["interval"]) if gain else ""
        )
        lines.append(line | {name: cell(figures, name, stripped) for name in columns})
    return str(tabulate(lines, "keys", "pipe", disable_numparse=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("run", type=Path)
    add("title")
    add("rows", nargs="+", help="the first is the warm start, where the plot's curves begin")
    add("--metrics", nargs="+", default=[], help="beside CIDEr and bad endings")
    add("--over", help="the row to beat (default: the first)")
    add("--stripped", action="store_true", help="give each score without the bad endings too")
    add("--columns", nargs="+", default=[], choices=COLUMNS)
    add("--plot", choices=PLOTS)
    add("--note", default="", help="a line for below the table")
    args = parser.parse_args()
    columns, stem = [*args.metrics, "bad_endings", *args.columns], args.run / args.title
    trials = read_trials(args.data, args.run, args.rows, ["CIDEr", *columns])

    notes = [KEY, "After a / is the score with bad endings stripped." * args.stripped, args.note]
    text = table(trials, args.over or args.rows[0], columns, args.stripped)
    text += "\n\n" + "\n".join(filter(None, notes)) + "\n"
    write_text(stem.with_suffix(".md"), text)
    figures = {row: [trial.figures for trial in seeds] for row, seeds in trials.items()}
    write_text(stem.with_suffix(".json"), json.dumps(figures, indent=2) + "\n")
    if args.plot:
        start = trials[args.rows[0]][0]
        curves = {row: [trial.continuing(start) for trial in trials[row]] for row in args.rows[1:]}
        write_plot(args.plot, curves, stem.with_suffix(".png"))
    print(f"{text}Wrote {stem}.md and .json{', and the plot as .png' if args.plot else ''}")


if __name__ == "__main__":
    main()
