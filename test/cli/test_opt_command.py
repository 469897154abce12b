"""The command line, files and exit status of enzyme-opt."""

from pathlib import Path

import pytest

from enzyme_mlir.cli.opt import main
from enzyme_mlir.passes.generated_passes import PASSES

PROGRAM = """\
// Größe
func.func @f(%x: f64) -> tensor<1xf64> {
  %0 = enzyme.concat(%x)
      : (f64) -> tensor<1xf64>
  return %0 : tensor<1xf64>
}
"""

Capture = pytest.CaptureFixture[str]


@pytest.fixture
def source(tmp_path: Path) -> Path:
    path = tmp_path / "a file.mlir"
    path.write_bytes(PROGRAM.encode())
    return path


def test_help_lists_every_pass_and_option(capsys: Capture) -> None:
    assert main(["-help"]) == 0
    text = capsys.readouterr().out
    for definition in PASSES:
        assert f"--{definition.flag} " in text
        assert all(option.flag in text for option in definition.options)


def test_version(capsys: Capture) -> None:
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("enzyme-opt 0.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--enzyme-expnad"], "unknown pass or option 'enzyme-expnad'; did you mean 'enzyme-exp"),
        (["--enzyme-batch=fast"], "enzyme-batch: no such option 'fast'; it has none"),
        (["--enzyme-wrap=width=two"], "'width' must be an integer, not 'two'"),
        (["--enzyme=dataflow=maybe"], "'dataflow' must be true or false"),
        (["--enzyme=postpasses='cse"], "a brace or quote is never closed"),
        (["--cse=x=1"], "no such option x"),
        (["--verify-each=2"], "--verify-each must be true or false"),
        (["--pass-pipeline=cse"], "must be wrapped in 'builtin.module(...)'"),
        (["--pass-pipeline=builtin.module(cse"], "never closes 'builtin.module('"),
        (["--pass-pipeline=any(cse))"], "closes a parenthesis that it never opened"),
        (["--pass-pipeline=any(cse cse)"], "cannot read the pipeline"),
        (["--pass-pipeline=any(affine-loop-tile)"], "did you intend to nest?"),
        (["--pass-pipeline=any(func.func(enzyme-batch))"], "runs on a module, not on 'func.func'"),
        (["--pass-pipeline=any(cse)", "--cse"], "cannot be combined with '--cse'"),
        (["--emit-bytecode", "--split-input-file"], "cannot be combined"),
        (["other.mlir"], "expected one input file"),
        (["-o"], "'-o' needs a value"),
    ],
)
def test_bad_command_line(source: Path, capsys: Capture, arguments: list[str], message: str):
    assert main([str(source), *arguments]) == 1
    output, errors = capsys.readouterr()
    assert message in errors
    assert not output


def test_unreadable_and_unwritable_paths(source: Path, tmp_path: Path, capsys: Capture) -> None:
    assert main([str(tmp_path)]) == 1
    assert "cannot read" in capsys.readouterr().err
    assert main([str(source), "-o", str(tmp_path / "missing" / "out.mlir")]) == 1
    assert "cannot write" in capsys.readouterr().err


def test_output_is_written_only_on_success(source: Path, tmp_path: Path) -> None:
    output = tmp_path / "out.mlir"
    assert main([str(source), "-o", str(output)]) == 0
    written = output.read_text()
    assert "enzyme.concat(%arg0)" in written
    source.write_bytes(f"{PROGRAM}// -----\nnonsense".encode())
    assert main([str(source), "--split-input-file", f"-o={output}"]) == 1
    assert output.read_text() == written
    assert sorted(tmp_path.iterdir()) == [source, output]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_newlines_and_byte_order_mark(source: Path, capsys: Capture, newline: str, encoding: str):
    flags = [str(source), "--mlir-print-debuginfo"]
    assert main(flags) == 0
    clean = capsys.readouterr().out
    source.write_text(PROGRAM, encoding, newline=newline)
    assert main(flags) == 0
    assert capsys.readouterr().out == clean


def test_other_encodings_are_refused(source: Path, capsys: Capture) -> None:
    source.write_text(PROGRAM, "utf-16")
    assert main([str(source)]) == 1
    assert "is neither UTF-8 text nor MLIR bytecode" in capsys.readouterr().err
