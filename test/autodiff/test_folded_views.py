"""Gradients through views that overlap themselves, wherever those are made."""

import numpy as np
import pytest

import enzyme_mlir

TYPES = """
!row = memref<7xf64>
!windows = memref<4x4xf64, strided<[?, ?]>>
!square = tensor<4x4xf64>
"""
READS = {
    "whole": "%t = bufferization.to_tensor %w : !windows to !square",
    "copied": """%copy = memref.alloc() : memref<4x4xf64>
        memref.copy %w, %copy : !windows to memref<4x4xf64>
        %t = bufferization.to_tensor %copy : memref<4x4xf64> to !square""",
}
MARKS = """{activity = [#enzyme<activity enzyme_dup>],
            ret_activity = [#enzyme<activity enzyme_activenoneed>]}"""


def view(name, row):
    return f"""%one{name} = arith.constant 1 : index
        %{name} = memref.reinterpret_cast %{row} to offset: [0], sizes: [4, 4],
            strides: [%one{name}, %one{name}] : !row to !windows"""


def source(read, maker):
    call = "%t = func.call @read(%w) : (!windows) -> !square"
    bodies = {
        "itself": f"{view('w', 'x')}\n{read}",
        "caller": f"{view('w', 'x')}\n{call}",
        "callee": f"%w = func.call @windows(%x) : (!row) -> !windows\n{read}",
    }
    request = f"enzyme.autodiff @f(%x, %dx, %seed) {MARKS} : (!row, !row, !square) -> ()"
    if maker == "requester":
        request = f"""{view("w", "x")}\n{view("dw", "dx")}
            enzyme.autodiff @read(%w, %dw, %seed) {MARKS} : (!windows, !windows, !square) -> ()"""
    windows = f"""func.func private @windows(%x: !row) -> !windows attributes {{no_inline}} {{
        {view("w", "x")}
        return %w : !windows
    }}"""
    return f"""{TYPES}
    {windows * (maker == "callee")}
    func.func private @read(%w: !windows) -> !square attributes {{no_inline}} {{
        {read}
        return %t : !square
    }}
    func.func private @f(%x: !row) -> !square {{
        {bodies.get(maker, bodies["itself"])}
        return %t : !square
    }}
    func.func @main(%x: !row, %dx: !row, %seed: !square) {{
        {request}
        return
    }}"""


@pytest.mark.parametrize("maker", ["itself", "caller", "callee", "requester"])
def test_each_window_adds_its_share(maker):
    dx = np.ones(7)
    enzyme_mlir.compile(source(READS["whole"], maker))["main"](np.ones(7), dx, np.ones((4, 4)))
    assert dx.tolist() == [2, 3, 4, 5, 4, 3, 2]


def test_the_adjoint_of_a_copy_of_given_windows_is_not_parallel():
    text = enzyme_mlir.compile(source(READS["copied"], "requester")).text("mlir")
    adjoint = text[text.index("func.func private @differead") :]
    assert "scf.for" in adjoint
    assert "scf.parallel" not in adjoint
