#!/usr/bin/env bash
# Sets up, then runs ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy &

# The pages are tested in a real browser. Root takes Debian's, and anyone else Playwright's own download.
if ! command -v chromium >/dev/null; then
  if ((EUID == 0)) && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium >/dev/null
  else
    playwright install --only-shell chromium
  fi
fi

wait $!
pytest --numprocesses 2 --dist worksteal "$@"
