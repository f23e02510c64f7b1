"""Copy the stages of a finished `osct train` into an experiment's folder, under the experiments' names."""

import argparse
import json
import os
import shutil
from pathlib import Path

from osct_plugin import history
from osct_plugin.pipeline.commands import BEST
from osct_plugin.pipeline.run_folder import FINISHED, RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    run = RunFolder(args.run)
    record = run.record()
    if not record or not record.plan.model.startswith("meshed_transformer"):
        return
    seed = record.settings.get("--seed", 1)
    names = {"offpolicy": f"offpolicy-{seed}", "scst": f"scst-{seed}"}
    if record.settings.get("--recipe") == "paper":
        names = {"behaviour": "autoencoder", "offpolicy": f"paper-{seed}"}
    for stage in record.plan.stages:
        source, copy = run.path / stage.name, args.out / names.get(stage.name, stage.name)
        if not (copy / FINISHED).exists():
            copy.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / BEST, copy / BEST)
            past = history.read_history(source / history.FILE)
            data = os.path.relpath(run.data.resolve(), copy.resolve())
            lines = [past.run | {"data": data}, *past.records["train"], *past.records["valid"]]
            (copy / history.FILE).write_text("".join(json.dumps(line) + "\n" for line in lines))
            (copy / FINISHED).write_text("reused\n")


if __name__ == "__main__":
    main()
