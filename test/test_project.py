"""The package keeps its layers, and the demo works."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from enzyme_mlir.dialect.io import new_context
from enzyme_mlir.passes.generated_passes import PASSES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "enzyme_mlir"
LAYERS = [
    row.split()
    for row in """
    errors caching
    files compiling
    pickling
    plugins
    ir
    generator dialect
    analysis runtime
    frontends
    autodiff
    codegen launcher
    backends.cpu backends.cuda backends.xla
    passes
    program
    custom checking
    operators nn jax
    cli
    """.strip().splitlines()
]
"""From the bottom up. A folder imports only itself and those of earlier rows."""
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path not in (PACKAGE / "__init__.py", PACKAGE / "backends/__init__.py")
}

NOT_OPS = set(
    """
    bufferization.manual_deallocation bufferization.writable llvm.align llvm.arithmetic.fence
    llvm.byval llvm.emit_c_interface llvm.linkage llvm.noalias llvm.readnone nvvm.kernel
    """.split()
)
"""Attributes and intrinsics."""


def place(module):
    """Return the row and the folder of a module."""
    found = ((row, x) for row, folders in enumerate(LAYERS) for x in folders)
    return next((row, x) for row, x in found if f"{module}.".startswith(f"{x}."))


def imports(node):
    """Yield the modules of ours that are imported anywhere in `node`, even for annotations."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        assert not getattr(node, "level", 0), "a relative import"
        for name in (prefix + alias.name for alias in node.names):
            package, _, name = name.partition(".")
            if package == "enzyme_mlir" and name != "__version__":
                yield name if name in MODULES else name.rpartition(".")[0]
    else:
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(path.read_bytes()) for name, path in MODULES.items()}


def test_imports_point_downward(trees):
    pairs = [(name, x) for name, tree in trees.items() for x in imports(tree)]
    across = [(name, x) for name, x in pairs if place(x) != place(name)]
    assert not [f"{name} imports {x}" for name, x in across if place(x)[0] >= place(name)[0]]


def test_no_modules_import_one_another(trees):
    graphlib.TopologicalSorter({name: set(imports(tree)) for name, tree in trees.items()}).prepare()


def test_differentiation_names_no_target(trees):
    nodes = [(name, x) for name, tree in trees.items() for x in ast.walk(tree)]
    named = [name for name, x in nodes if getattr(x, "value", None) in ("cpu", "cuda", "xla")]
    assert not [name for name in named if name.startswith(("autodiff", "codegen"))]


def test_every_op_name_in_the_source_is_that_of_an_op(trees):
    """Ops are built and found by name, so a misspelt one would silently never match."""
    dialects = "affine|arith|bufferization|cf|complex|func|gpu|index|linalg|llvm|math|memref|scf"
    pattern = re.compile(rf"({dialects}|builtin|nvvm|tensor|ub|vector)\.[\w.]*[a-z0-9]")
    nodes = (x for tree in trees.values() for x in ast.walk(tree) if isinstance(x, ast.Constant))
    names = {x.value for x in nodes if pattern.fullmatch(str(x.value))}
    assert names - set(filter(new_context().is_registered_operation, names)) <= NOT_OPS


def test_no_two_modules_share_a_name():
    names = Counter(path.name for path in MODULES.values() if path.stem != "__init__")
    assert not [name for name, count in names.items() if count > 1]


def test_every_stage_has_a_lit_test():
    lines = (x for path in ROOT.glob("test/**/*.mlir") for x in path.read_text().splitlines())
    flags = {flag for x in lines if "RUN:" in x for flag in re.findall(r"--([\w-]+)", x)}
    assert not [x.flag for x in PASSES if x.flag not in flags]


@pytest.mark.parametrize(
    ("flag", "unused"), [("--cse", "analysis|autodiff"), ("--enzyme-expand", "custom")]
)
def test_a_pass_loads_only_the_layers_that_it_runs(flag, unused):
    script = f"import sys, enzyme_mlir.cli.opt as opt; opt.main(['{flag}']); print(*sys.modules)"
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, input="module {}", capture_output=True, text=True, check=True)
    layers = rf"backends|codegen\.(?!adjoints)|generator|launcher|operators|runtime|{unused}"
    heavy = rf"jax|cuda|islpy|enzyme_mlir\.(?:{layers})"
    assert "enzyme_mlir.passes" in run.stdout
    assert not [name for name in run.stdout.split() if re.match(heavy, name)]


def test_the_demo_agrees_with_finite_differences():
    run = subprocess.run([sys.executable, ROOT / "examples/lorenz96.py"], capture_output=True)
    assert run.returncode == 0, run.stderr
    assert b"finite differences" in run.stdout
