"""The package keeps its layers, and the README and the manual stay true."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = [
    "errors",
    "files ir plugins",
    "dialect generator",
    "analysis runtime",
    "launcher rules transforms",
    "backends",
    "isolation passes",
    "custom program",
    "checking jax nn operators",
    "cli",
]
"""From the bottom up. A part may import its own layer and those below."""
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "enzyme_mlir" and name[1:])


def test_imports_point_downward():
    package, upward = ROOT / "enzyme_mlir", []
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        height = HEIGHT[path.relative_to(package).parts[0].removesuffix(".py")]
        upward += [f"{path}: {x}" for x in imported_parts(path) if HEIGHT.get(x, 0) > height]
    assert not upward


def test_a_stock_pass_loads_no_rules_and_no_back_end():
    script = "import sys; from enzyme_mlir.cli import opt; opt.main(['--cse']); print(*sys.modules)"
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, input="module {}", capture_output=True, text=True, check=True)
    heavy = r"\b(?:jaxlib|cuda|enzyme_mlir\.(?:backends|rules|runtime|generator))\S*"
    assert "enzyme_mlir.passes" in run.stdout
    assert not [name for name in run.stdout.split() if re.match(heavy, name)]


def test_the_first_example_in_the_readme(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    exec(code, {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_demo_agrees_with_finite_differences():
    run = subprocess.run([sys.executable, ROOT / "examples/lorenz96.py"], capture_output=True)
    assert run.returncode == 0, run.stderr
    assert b"finite differences" in run.stdout
