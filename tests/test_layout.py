import re

from helpers import ROOT
from programs import command

LAYERS = [
    "__init__",
    "api",
    "cli",
    "pipeline",
    "web",
    "inference",
    "register",
    "criterions",
    "tasks",
    "rl",
    "models",
    "priors",
]
LAYERS += ["metrics", "data", "compat", "hardware", "progress", "options", "errors"]


def test_imports_point_downwards():
    for path in (ROOT / "osct_plugin").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for imported in re.findall(r"(?:from|import) osct_plugin(?:\.| import )([a-z]+)", path.read_text()):
            assert LAYERS.index(imported) >= LAYERS.index(layer), f"{path} imports {imported}"


def test_scoring_loads_no_torch():
    modules = (
        "osct_plugin.cli.main, osct_plugin.metrics.scores, osct_plugin.web.report, osct_plugin.web.server"
    )
    loaded = command("python", "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert "osct_plugin.metrics.scores" in loaded and "torch" not in loaded
