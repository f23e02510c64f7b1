"""scripts/setup.sh, in a copy of the checkout. Nothing is installed: a stand-in plays pip."""

import os
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT

TALKATIVE_PIP = """#!/bin/sh
for line in $(seq 200); do echo "pip's line $line"; done
case "$*" in *"${FAIL_ON:-never}"*) echo "ERROR: the cause" >&2; exit 1 ;; esac
"""


@pytest.fixture
def setup(tmp_path):
    for name in ("scripts", "hook"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)

    def setup(**env):
        env = {**os.environ, "PYTHON": sys.executable, **env}
        return subprocess.run([tmp_path / "scripts/setup.sh"], env=env, capture_output=True, text=True)

    return setup


@pytest.fixture
def venv(tmp_path):
    venv = tmp_path / ".venv"
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").write_text(TALKATIVE_PIP)
    (venv / "bin/python").chmod(0o755)
    (venv / "place").write_text(f"{tmp_path.resolve()} {os.path.realpath(sys._base_executable)}")
    return venv


def test_setup_names_all_that_is_missing(setup, tmp_path):
    for python, missing in (
        ("no-python", ["Python 3.10 to 3.13", "C++ compiler"]),
        (sys.executable, ["C++ compiler"]),
    ):
        result = setup(PYTHON=python, CXX="no-compiler")
        lines = result.stderr.splitlines()
        assert result.returncode == 1 and all(a in b for a, b in zip(missing, lines, strict=True))
    assert not (tmp_path / ".venv").exists()


def test_setup_prints_a_few_lines_and_keeps_the_rest_in_its_log(setup, venv):
    result = setup()
    assert result.returncode == 0 and not result.stdout and len(result.stderr.splitlines()) <= 3
    assert str(venv / "setup.log") in result.stderr and "pip's line 200" in (venv / "setup.log").read_text()
    assert setup().stderr == ""


@pytest.mark.parametrize("step", ["pip==", "kenlm", "--editable"])
def test_a_failed_setup_names_its_log_and_is_tried_again(setup, venv, step):
    result = setup(FAIL_ON=step)
    lines = result.stderr.splitlines()
    assert result.returncode == 1 and len(lines) < 20 and str(venv / "setup.log") in lines[-1]
    assert "ERROR: the cause" in result.stderr
    assert "Installed" in setup().stderr
