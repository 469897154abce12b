"""`enzyme-run`."""

import ml_dtypes
import numpy as np
import pytest

from enzyme_mlir.cli.run import main

SOURCE = """\
func.func @main(%x: f64, %t: tensor<2xf64>) -> (f64, tensor<2xf64>) {
  %u = arith.negf %t : tensor<2xf64>
  return %x, %u : f64, tensor<2xf64>
}
func.func @copy(%a: memref<2x2xbf16>, %b: memref<2x2xbf16, strided<[1, ?]>>) {
  memref.copy %a, %b : memref<2x2xbf16> to memref<2x2xbf16, strided<[1, ?]>>
  return
}
func.func @check(%ok: i1, %t: tensor<?xf64>) {
  cf.assert %ok, "not ok"
  return
}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.mlir").write_text(SOURCE)

    def command(*words, status=0):
        assert main(["in.mlir", *words]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return command


def test_literals_in_and_results_out(run):
    assert run("-1e-3", "[0.1, -inf]") == "-0.001\n[-0.1,  inf]\n"


def test_written_buffers_are_shown(run):
    shown = run("--entry", "copy", "[[1, 2], [3, 4]]", "zeros")
    assert shown == "arg1 = [[1, 2],\n        [3, 4]]\n"


def test_files_in_and_out(run):
    values = np.arange(4).reshape(2, 2).astype(ml_dtypes.bfloat16)
    np.save("a.npy", values)
    run("--entry", "copy", "a.npy", "eye", "-o", "b.npy")
    np.testing.assert_array_equal(np.load("b.npy").view(values.dtype), values)
    run("2", "ones", "-o", "all.npz")
    assert {k: x.tolist() for k, x in np.load("all.npz").items()} == {
        "result0": 2,
        "result1": [-1, -1],
    }


def test_pickles_are_never_loaded(run):
    np.save("objects.npy", np.array([{}, {}]), allow_pickle=True)
    assert "is not a .npy file of numbers" in run("1", "objects.npy", status=1)


def test_emit(run, tmp_path):
    assert "func.func @main" in run("--emit", "mlir")
    assert "define void @check" in run("--emit", "llvm")
    assert "check:" in run("--emit", "asm")
    run("--emit", "object", "-o", "out.o")
    assert b"aligned_alloc" in (tmp_path / "out.o").read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--entry check false []", 'in.mlir:10:3: error: not ok\n  cf.assert %ok, "not ok"\n  ^'),
        ("--entry check true ones", "cannot be 'ones', which needs a static shape"),
        ("--entry absent", "there is no public function @absent"),
        ("1", "takes 2 arguments, but got 1"),
        ("1 [1,2,3]", "argument 1 of @main (tensor<2xf64>) must have shape (2,), not (3,)"),
        ("1 [1,[2]]", "has an element [1] that must have shape"),
        ("print(1) [1,2]", "not a number, a list or a .npy file"),
        ("1 absent.npy", "cannot read 'absent.npy'"),
        ("1 ones -o out.npy", "holds one value, and the call gave 2"),
        ("1 ones -o out.txt", "name a .npy or .npz file"),
        ("--emit object", "needs -o"),
        ("1 --emit asm", "takes no arguments"),
    ],
)
def test_refusals(run, words, message):
    assert message in run(*words.split(), status=1)
