"""The package keeps its layers, and the demo works."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "enzyme_mlir"
LAYERS = """
    errors files caching compiling pickling plugins ir generator dialect runtime analysis launcher
    transforms rules transforms.requests transforms.tidy.cleanup
    backends isolation passes program custom checking operators nn jax cli
""".split()
"""From the bottom up. A module belongs to the longest name that it starts with."""
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.parent != PACKAGE or path.stem != "__init__"
}


def height(module):
    return LAYERS.index(max((x for x in LAYERS if f"{module}.".startswith(f"{x}.")), key=len))


def imports(node, for_types):
    """Yield the modules of ours that are imported anywhere in `node`, in a function or not."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        assert not getattr(node, "level", 0), "a relative import"
        for name in (prefix + alias.name for alias in node.names):
            package, _, name = name.partition(".")
            if package == "enzyme_mlir" and name != "__version__":
                yield name if name in MODULES else name.rpartition(".")[0]
    elif for_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, for_types)


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(path.read_bytes()) for name, path in MODULES.items()}


def test_imports_point_downward(trees):
    pairs = [(name, x) for name, tree in trees.items() for x in imports(tree, for_types=True)]
    assert not [f"{name} imports {x}" for name, x in pairs if height(x) > height(name)]


def test_no_modules_import_one_another(trees):
    """Annotations are let off: the rule tables name the drivers that look rules up in them."""
    graph = {name: set(imports(tree, for_types=False)) for name, tree in trees.items()}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("flag", "unused"), [("--cse", "analysis|rules|transforms"), ("--enzyme-expand", "custom")]
)
def test_a_pass_loads_only_the_layers_that_it_runs(flag, unused):
    script = f"import sys, enzyme_mlir.cli.opt as opt; opt.main(['{flag}']); print(*sys.modules)"
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, input="module {}", capture_output=True, text=True, check=True)
    heavy = rf"jax|cuda|enzyme_mlir\.(?:backends|generator|launcher|operators|runtime|{unused})"
    assert "enzyme_mlir.passes" in run.stdout
    assert not [name for name in run.stdout.split() if re.match(heavy, name)]


def test_the_demo_agrees_with_finite_differences():
    run = subprocess.run([sys.executable, ROOT / "examples/lorenz96.py"], capture_output=True)
    assert run.returncode == 0, run.stderr
    assert b"finite differences" in run.stdout
