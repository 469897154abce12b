"""Split reverse mode gives what combined mode gives, whatever happens between its halves."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from asking import program, reverse
from manual_pages import listing
from numpy.testing import assert_allclose, assert_array_equal
from test_custom_rules import product, user

import enzyme_mlir
from enzyme_mlir.cli import opt
from enzyme_mlir.dialect.requests import Activity, Derivative, Mode
from enzyme_mlir.passes.differentiate import add_halves
from enzyme_mlir.passes.wrap import add_derivative

M, T = "memref<?xf64>", "tensor<?xf64>"


def half(source, which, activity, returns, width=1):
    module = enzyme_mlir.parse(source)
    lists = (tuple(Activity(f"enzyme_{x}") for x in words.split()) for words in (activity, returns))
    with module.context, module.operation.location:
        add_derivative(module.operation, Derivative(Mode.REVERSE, "f", *lists, width), half=which)
    return module


def halves(source, *request):
    return [enzyme_mlir.compile(half(source, x, *request))["f"] for x in ("primal", "gradient")]


IN_PLACE = program(f"""
func.func private @square(%x: {M}, %k: f64) attributes {{no_inline}} {{
  %n = memref.dim %x, %c0 : {M}
  scf.for %i = %c0 to %n step %c1 {{
    %a = memref.load %x[%i] : {M}
    %positive = arith.cmpf ogt, %a, %f0 : f64
    scf.if %positive {{
      %b = arith.mulf %a, %a : f64
      %c = arith.mulf %b, %k : f64
      memref.store %c, %x[%i] : {M}
    }}
  }}
  return
}}
func.func @f(%x: {M}, %scratch: {M}, %k: f64, %n: index) -> f64 {{
  memref.copy %x, %scratch : {M} to {M}
  scf.for %t = %c0 to %n step %c1 {{
    func.call @square(%scratch, %k) : ({M}, f64) -> ()
  }}
  memref.copy %scratch, %x : {M} to {M}
  %y = memref.load %x[%c0] : {M}
  return %y : f64
}}""")


@pytest.mark.parametrize("width", [1, 5])
def test_the_caller_may_overwrite_its_inputs_and_ask_again(width):
    request = ("dup const active const", "active", width)
    primal, gradient = halves(IN_PLACE, *request)
    combined, random = reverse(IN_PLACE, *request), np.random.default_rng(0)
    lanes = (width,) * (width > 1)
    for point, iterations in (([1.1, -2, 0.7], 3), ([1.5], 0)):
        x, scratch = np.array(point), np.zeros(len(point))
        y, tape = primal(x, scratch, 0.9, iterations)
        x[:] = scratch[:] = np.nan
        for _ in range(2):
            dx, seed = random.normal(size=(*lanes, len(point))), random.normal(size=lanes)
            wanted = dx.copy()
            value, dk = combined(np.array(point), wanted, scratch, 0.9, iterations, seed)
            assert y == value
            assert_allclose(gradient(tape, dx, seed), dk)
            assert_allclose(dx, wanted)


@pytest.mark.parametrize("loop", ["", "{enzyme.enable_checkpointing = true}"])
@pytest.mark.parametrize(
    ("kind", "multiply", "x"),
    [
        (T, "arith.mulf", np.array([1.1, -0.9, 0.5])),
        ("tensor<2xf32>", "arith.mulf", np.float32([1.25, -0.5])),
        ("vector<3xf64>", "arith.mulf", np.array([1.1, -0.9, 0.5])),
        ("complex<f64>", "complex.mul", 0.6 + 0.7j),
    ],
    ids=["dynamic", "static", "vector", "complex"],
)
def test_values_of_each_kind_cross_the_tape(kind, multiply, x, loop):
    source = program(f"""
    func.func @f(%x: {kind}, %n: index) -> {kind} {{
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%v = %x) -> {kind} {{
        %w = {multiply} %v, %x : {kind}
        scf.yield %w : {kind}
      }} {loop}
      return %y : {kind}
    }}""")
    primal, gradient = halves(source, "active const", "activenoneed")
    tape = primal(x, 7)
    for seed in (x, 2 * x):
        assert_allclose(gradient(tape, seed), seed * np.conj(8 * x**7), rtol=1e-6)


DOT = program(f"""
func.func @f(%x: {M} MARK, %w: {M}) -> f64 {{
  %n = memref.dim %x, %c0 : {M}
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%s = %f0) -> f64 {{
    %a = memref.load %x[%i] : {M}
    %b = memref.load %w[%i] : {M}
    %t = math.fma %a, %b, %s : f64
    scf.yield %t : f64
  }}
  return %y : f64
}}""")


def test_a_read_only_buffer_is_passed_again_and_not_saved():
    primal, gradient = halves(DOT.replace("MARK", "{enzyme.readonly}"), "const dup", "activenoneed")
    x, dw = np.arange(1000.0), np.zeros(1000)
    tape = primal(x, x.copy())
    assert tape.nbytes < 100
    gradient(tape, x, dw, 2.0)
    assert_array_equal(dw, 2 * x)


@pytest.mark.parametrize("mark", ["", "{enzyme.readonly}"])
def test_a_custom_rule_copies_only_what_is_not_read_only(mark):
    source = product() + user("").replace(f"@f(%x: {M}", f"@f(%x: {M} {mark}")
    primal, gradient = halves(source, "const dup dup", "")
    x, dy = np.arange(100.0), np.zeros(100)
    tape = primal(x.copy(), np.ones(100), np.zeros(100))
    assert tape.nbytes // x.nbytes == (not mark)
    gradient(tape, *[x] * bool(mark), dy, np.ones(100))
    assert_array_equal(dy, x)


def test_both_halves_at_once_with_shadows_of_any_strides():
    module = enzyme_mlir.parse(DOT.replace("MARK", ""))
    activities = (Activity.CONST, Activity.DUP), (Activity.ACTIVE,)
    request, names = Derivative(Mode.REVERSE, "f", *activities, 2), {"primal": "a", "gradient": "b"}
    for function in add_halves(module.operation, request, names, strided=True):
        del function.attributes["sym_visibility"]
    compiled, dw = enzyme_mlir.compile(module), np.zeros((3, 2))
    y, tape = compiled["a"](np.arange(3.0), np.ones(3))
    compiled["b"](tape, dw.T, np.array([1.0, 10]))
    assert y == 3
    assert_array_equal(dw, [[0, 0], [1, 10], [2, 20]])


def test_a_foreign_tape_or_a_wrong_shadow_is_an_error():
    primal, gradient = halves(DOT.replace("MARK", ""), "const dup", "activenoneed")
    tape = primal(np.ones(3), np.ones(3))
    for wrong in (tape[:-8].copy(), tape[:4].copy(), np.zeros_like(tape)):
        with pytest.raises(enzyme_mlir.Error, match="not a tape of this function"):
            gradient(wrong, np.zeros(3), 1.0)
    with pytest.raises(enzyme_mlir.Error, match="the shadow of argument 1 does not have the shape"):
        gradient(tape, np.zeros(2), 1.0)


def test_only_the_tape_outlives_a_half():
    for which, left in (("primal", 1), ("gradient", 0)):
        text = enzyme_mlir.to_text(half(IN_PLACE, which, "dup const active const", "active"))
        assert text.count("memref.alloc(") - text.count("memref.dealloc") == left


SWAP = program(f"""
func.func @f(%x: {M}, %y: {M}, %n: index) {{
  scf.for %i = %c0 to %n step %c1 iter_args(%u = %x, %v = %y) -> ({M}, {M}) {{
    %a = memref.load %u[%c0] : {M}
    %b = arith.mulf %a, %a : f64
    memref.store %b, %v[%c0] : {M}
    scf.yield NEXT : {M}, {M}
  }} LOOP
  return
}}""")


@pytest.mark.parametrize(
    ("next_", "loop", "message"),
    [
        ("%v, %u", "", "this active buffer is carried by a loop"),
        ("%u, %v", "{enzyme.enable_checkpointing = true}", "a checkpointed loop over buffers"),
    ],
)
def test_what_needs_a_handle_on_the_tape_is_refused(next_, loop, message):
    with pytest.raises(enzyme_mlir.Error, match=message) as raised:
        half(SWAP.replace("NEXT", next_).replace("LOOP", loop), "primal", "dup dup const", "")
    assert raised.value.position is not None


SOURCE = listing("split-mode.md", "f.mlir")
FLAGS = [
    f"--enzyme-wrap=infn=f {half} argTys=enzyme_dup,enzyme_active retTys=enzyme_active"
    for half in ("outfn=first mode=ReverseModePrimal", "outfn=second mode=ReverseModeGradient")
]


def test_the_example_in_the_manual_with_each_half_from_a_process_of_its_own():
    text = SOURCE
    for flag in FLAGS:
        command = [Path(sys.executable).with_name("enzyme-opt"), flag]
        text = subprocess.run(command, input=text, capture_output=True, text=True).stdout
    dk = enzyme_mlir.compile(text)["main"](np.ones(1), dx := np.zeros(1), 2.0)
    assert_allclose([dk, *dx], 2 * np.sin(1) * np.array([np.sin(1), 2 * np.cos(1)]))


def test_a_declaration_of_another_type_is_told_the_right_one(tmp_path, capsys):
    (tmp_path / "f.mlir").write_text(SOURCE)
    assert opt.main([f"{FLAGS[1]} width=3", str(tmp_path / "f.mlir")]) == 1
    expected = "(memref<?xi8>, memref<3x?xf64>, tensor<3xf64>) -> tensor<3xf64>"
    assert f"expected the signature {expected}" in capsys.readouterr().err
