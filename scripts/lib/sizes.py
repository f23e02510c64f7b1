"""Print a profile's sizes and schedules as shell variables. They are in osct_plugin/pipeline/recipes."""

import argparse
import json
import shlex
from itertools import pairwise
from pathlib import Path
from typing import Any

from osct_plugin import history
from osct_plugin.pipeline import recipes
from osct_plugin.pipeline.plan import kind_of_text
from osct_plugin.pipeline.run_folder import RunFolder


def profile_sizes(name: str, kind: str, target: str) -> dict[str, Any]:
    profile, usual = recipes.load("experiments")[name], recipes.load("default")[kind]
    sizes = {"repetition": usual["repetition"], **profile}
    for role, length in profile.get("lengths", {}).get(kind, {}).items():
        sizes[role] = [length, usual[role]["batch_size"], usual[role]["rate"], *usual[role].get("flags", [])]
    for role, leading in profile.get("targets", {}).get(target, {}).items():
        sizes[role] = [*leading, *sizes[role][len(leading) :]]
    return sizes


def run_sizes(run: RunFolder, kind: str, target: str) -> dict[str, Any]:
    """The small profile, but with the RUN's own stages where its model is the target."""
    sizes, record = profile_sizes("small", kind, target), run.record()
    if record and record.plan.model.startswith(target):
        sizes["size"] = record.plan.model.removeprefix(target)
        for stage in record.plan.stages:
            validations = history.read_history(run.path / stage.name / history.FILE).records["valid"]
            sizes[stage.role][0] = validations[-1]["updates"]
            # The paper's rate and flags belong to its own criterion.
            if stage.role == "rl" and "--recipe" in record.settings:
                continue
            sizes[stage.role][1:3] = stage.batch_size, stage.rate
            flags = dict(pairwise(stage.flags))
            sizes["repetition"] = flags.get("--repetition", sizes["repetition"])
            for flag in "--feature-noise", "--repetition-in":
                if flag in flags:
                    sizes[stage.role] += [flag, flags[flag]]
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("profile")
    parser.add_argument("target", help="the architecture that RL trains, without its size")
    args = parser.parse_args()
    kind = kind_of_text(json.loads((args.data / "manifest.json").read_bytes())["max_length"])
    if args.profile == "run":
        sizes = run_sizes(RunFolder(args.data.parent), kind, args.target)
    else:
        sizes = profile_sizes(args.profile, kind, args.target)
    for name in ("size", "ablation", "repetition"):
        print(f"{name.upper()}={shlex.quote(str(sizes[name]))}")
    for name in ("warm_start", "behaviour", "rl", "language_model"):
        print(f"{name.upper()}=({shlex.join(map(str, sizes[name]))})")


if __name__ == "__main__":
    main()
