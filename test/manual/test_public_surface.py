"""Every public name, signature and flag is a promise: it is pinned, and the manual covers it."""

import inspect
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
from manual_pages import ROOT

import enzyme_mlir
from enzyme_mlir import custom, launcher, nn
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.cli import opt, run, tblgen
from enzyme_mlir.operators.problem import Options
from enzyme_mlir.passes.generated_passes import PASSES

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ["enzyme_mlir", *(f"enzyme_mlir.{x}" for x in ("custom", "jax", "launcher", "nn"))]
PAGES = {"enzyme-opt": "enzyme-opt.md", "enzyme-run": "running.md", "Common.td": "custom-rules.md"}
SOURCE = """
func.func @f(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}"""


def spelt(name, value):
    """Return a function's name with its parameters, less their annotations, or else the name."""
    if not inspect.isroutine(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(instance, base=object, interface=None):
    """Those that an object really has. An interface names their parameters, if there is one."""
    names = [x for x in dir(instance) if not x.startswith("_") and not hasattr(base, x)]
    return [spelt(x, getattr(interface, x, None) or getattr(instance, x)) for x in names]


def helpers(monkeypatch):
    """Return what a forward and a reverse handler are given."""
    seen = []
    for table in (Forward.rules, Reverse.rules):
        monkeypatch.setitem(table, "math.sin", table["math.sin"])
    monkeypatch.setattr("enzyme_mlir.custom.handlers.describe_op", lambda *_: None)
    for decorator in (custom.forward, custom.reverse):
        decorator(op="math.sin")(lambda helper, _: seen.append(helper))
    for operator in (enzyme_mlir.derivative, enzyme_mlir.gradient):
        operator(enzyme_mlir.compile(SOURCE)["f"])
    return seen


def python_surface(monkeypatch):
    found = {}
    for module in map(import_module, MODULES):
        found[module.__name__] = [spelt(name, getattr(module, name)) for name in module.__all__]
    program, saved = enzyme_mlir.compile(SOURCE), ROOT / "test/backends/cuda/Inputs/version1.cuda"
    pullback, on_gpu = enzyme_mlir.pullback(program["f"]), launcher.load(saved)
    array = launcher.DeviceArray(mock.MagicMock(), 0, (), np.dtype(float))
    found |= {
        "Error": members(enzyme_mlir.CheckFailed(""), AssertionError),
        "Program": members(program, Mapping),
        "Function": members(program["f"]),
        "Function for XLA": members(enzyme_mlir.compile(SOURCE, target="xla")["f"]),
        "**options": list(Options.__annotations__),
        "Operator": members(enzyme_mlir.jacobian(program["f"], sparsity=np.eye(1))),
        "pullback(f)": members(pullback),
        "pullback(f).at(x)": members(pullback.at(1.0)),
        "hvp(f)": members(enzyme_mlir.hvp(program["f"])),
        "Kernel": members(nn.dropout("f", (1,), 0.5)),
        "launcher.Program": members(on_gpu, Mapping),
        "Function for CUDA": members(on_gpu["main"]),
        "DeviceArray": members(array),
    }
    forward, reverse = helpers(monkeypatch)
    return found | {
        "ForwardHelper": members(forward, interface=custom.ForwardHelper),
        "ReverseHelper": members(reverse, interface=custom.ReverseHelper),
        "algebra": members(forward.algebra),
    }


def other_surface(capsys):
    found = {}
    for command in (opt, run, tblgen):
        try:
            command.main(["--help"])
        except SystemExit as exit:
            assert not exit.code
        options = capsys.readouterr().out.partition("options:")[2].partition("\n\n")[0]
        name = f"enzyme-{command.__name__.rpartition('.')[2]}"
        found[name] = re.findall(r"(?:^  (?!-h)|, (?=--))(--?[\w-]+)", options, re.MULTILINE)
    public = [x for x in PASSES if not x.is_stage]
    found["passes"] = [f"--{x.flag}" for x in public]
    found |= {f"--{x.flag}": [option.flag for option in x.options] for x in public if x.options}
    defined = re.findall(r"^(?:def|class) (\w+)", (ROOT / "tblgen/Common.td").read_text(), re.M)
    found["Common.td"] = [x for x in defined if x not in ("Helper", "Additive", "Rule")]
    return found


def test_the_surface_is_as_pinned(monkeypatch, capsys):
    surface = python_surface(monkeypatch) | other_surface(capsys)
    lines = [f"{owner}: {entry}" for owner, entries in surface.items() for entry in entries]
    assert sorted(lines) == sorted(PINNED.read_text().splitlines())


def is_covered(line):
    """Whether the entry is on the page of the API, or on one to which that sends its readers."""
    owner, _, entry = line.partition(": ")
    page = "reference/passes.md" if re.match("passes|--", owner) else PAGES.get(owner, "api.md")
    text = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", page))
    return re.search(rf"[`.]{re.escape(entry)}[` =\[]", text)


def test_the_manual_covers_it():
    assert not [line for line in PINNED.read_text().splitlines() if not is_covered(line)]
