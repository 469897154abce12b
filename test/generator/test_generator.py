"""enzyme-tblgen, on a copy of the TableGen folders."""

import ast
import shutil
from pathlib import Path

import pytest

from enzyme_mlir import Error
from enzyme_mlir.cli.tblgen import main
from enzyme_mlir.generator import records

ROOT = Path(__file__).parents[2]

Capture = pytest.CaptureFixture[str]


@pytest.fixture
def project(tmp_path: Path) -> Path:
    for folder in ("dialect", "passes", "tblgen"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def append(path: Path, text: str) -> None:
    path.write_text(path.read_text("utf-8") + text, "utf-8")


def test_check_notices_a_changed_record(project: Path, capsys: Capture) -> None:
    assert main([str(project)]) == 0
    assert main([str(project), "--check"]) == 0
    append(project / "dialect/EnzymeOps.td", 'def NewOp : Op<"new">;')
    assert main([str(project), "--check"]) == 1
    assert "generated_ops.py" in capsys.readouterr().err
    assert "NewOp" not in (project / "enzyme_mlir/dialect/generated_ops.py").read_text("utf-8")


def test_text_stays_data(project: Path) -> None:
    text = '"""\nraise SystemExit \\ é"'
    record = f'def NewOp : Op<"new"> {{ let summary = [{{{text}}}]; }}'
    append(project / "dialect/EnzymeOps.td", record)
    assert main([str(project)]) == 0
    tree = ast.parse((project / "enzyme_mlir/dialect/generated_ops.py").read_text("utf-8"))
    view = next(node for node in tree.body if getattr(node, "name", "") == "NewOp")
    assert ast.get_docstring(view, clean=False) == text


@pytest.mark.parametrize(
    ("file", "record", "message"),
    [
        ("dialect/EnzymeOps.td", "def A : Missing;", "Couldn't find class 'Missing'"),
        ("dialect/EnzymeOps.td", 'def "a b" : Op<"a">;', "where a Python identifier is needed"),
        (
            "dialect/EnzymeOps.td",
            'def A : Op<"a"> { let arguments = (ins Variadic<Index>:$a, Index:$b); }',
            "has the variadic 'a' before other operands",
        ),
        (
            "dialect/EnzymeOps.td",
            'def A : Op<"a"> { let arguments = (ins 1:$a); }',
            "gives 'a' neither a type nor an attribute kind",
        ),
        (
            "passes/Passes.td",
            'def A : Pass<"a", "a.b"> { let options = [IntOption<"n", "n", "", "1 + 1">]; }',
            "gives 'n' the default '1 + 1'",
        ),
    ],
)
def test_bad_record(project: Path, capsys: Capture, file: str, record: str, message: str) -> None:
    line = (project / file).read_text("utf-8").count("\n") + 1
    append(project / file, record)
    assert main([str(project)]) == 1
    errors = capsys.readouterr().err
    assert errors.startswith(f"{project / file}:{line}:")
    assert message in errors
    assert not (project / "enzyme_mlir").exists()


def test_missing_folder(tmp_path: Path, capsys: Capture) -> None:
    assert main([str(tmp_path)]) == 1
    assert "cannot find" in capsys.readouterr().err


def test_a_cycle_of_includes(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(records, "MAX_SECONDS", 0.2)
    (tmp_path / "a.td").write_text('include "a.td"\n')
    with pytest.raises(Error, match="does a file include itself"):
        records.load(tmp_path / "a.td")
