"""Rules in TableGen and in Python, and the examples of the page that teaches custom rules."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from asking import ask, ask_batch, forward, program, reverse, run
from manual_pages import listing
from mlir import ir
from mlir.passmanager import PassManager
from numpy.testing import assert_allclose, assert_array_equal
from rule_tables import TABLES

import enzyme_mlir
from enzyme_mlir import custom
from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.generated_inactive import INACTIVE_OPS
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.cli import opt
from enzyme_mlir.dialect.custom_rules import HANDLED
from enzyme_mlir.passes import differentiate

POW, SQUARE, TABLEGEN, PYTHON = (
    listing("custom-rules.md", name) for name in ("pow.mlir", "square.mlir", "pow.td", "pow.py")
)
CALL = "func.call @pow(%v, %y) : (f64, f64) -> f64"
OP = '"my.pow"(%v, %y) : (f64, f64) -> f64'
M = "memref<?xf64>"


@pytest.fixture(autouse=True)
def forget_rules():
    """Rules last as long as the process, which other tests share."""
    tables = list(TABLES.values())
    tables += [behaviour.DESCRIBED, behaviour.DEALLOCATORS, INACTIVE_OPS, *HANDLED.values()]
    before = [table.copy() for table in tables]
    yield
    for table, contents in zip(tables, before, strict=True):
        table.clear()
        table.update(contents)


def tower(power):
    return program(f"""
    func.func @f(%x: f64, %y: f64, %n: index) -> f64 {{
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%v = %x) -> f64 {{
        %w = {power}
        scf.yield %w : f64
      }}
      return %r : f64
    }}""")


@pytest.fixture(params=["ir", "tablegen", "python"])
def way(request, tmp_path):
    """The source of a loop of `pow`s, and what compiles it with a rule from the page."""
    source, flags = POW + tower(CALL), []
    if request.param == "tablegen":
        (tmp_path / "pow.td").write_text(TABLEGEN)
        source, flags = tower(OP), ["--allow-unregistered-dialect", f"--rules={tmp_path}/pow.td"]
    elif request.param == "python":
        (tmp_path / "pow.py").write_text(PYTHON)
        source = "func.func private @pow(f64, f64) -> f64" + tower(CALL)
        flags = ["--plugin", f"{tmp_path}/pow.py"]

    def compiled(text):
        (tmp_path / "in.mlir").write_text(text)
        paths = [f"{tmp_path}/in.mlir", "-o", f"{tmp_path}/out.mlir"]
        assert opt.main([*flags, "--enzyme", "--enzyme-batch", *paths]) == 0
        return run((tmp_path / "out.mlir").read_text().replace('"my.pow"', '"math.powf"'))

    return source, compiled


def test_a_rule_adds_nothing_for_a_result_that_is_discarded(way):
    source, compiled = way
    choice = "%c = arith.cmpf ogt, %x, %f0 : f64\n%s = arith.select %c, %r, %x : f64\nreturn %s :"
    source = choice.join(source.rsplit("return %r :", 1))
    gradient = compiled(ask(source, "autodiff", "active active const", "activenoneed"))
    assert gradient(-1.0, 0.5, 2, 1.0) == (1, 0)


def test_pow_with_either_argument_constant(way):
    source, compiled = way
    seeds = np.array([1.0, -2, 10])
    by_x = compiled(ask(source, "fwddiff", "dup const const", "dupnoneed", 3))
    assert_array_equal(by_x(-2.0, seeds, 3.0, 1), 12 * seeds)
    by_y = compiled(ask(source, "autodiff", "const active const", "activenoneed", 3))
    assert_allclose(by_y(2.0, 3.0, 2, seeds), 2**9 * np.log(2) * 6 * seeds)


def test_pow_under_a_second_derivative_and_a_batch(way):
    source, compiled = way
    source = ask(source, "autodiff", "active const const", "activenoneed", name="once")
    source = ask(
        source, "fwddiff", "dup const const const", "dupnoneed", callee="once", name="twice"
    )
    main = compiled(ask_batch(source, [2], shared=(1, 2, 3, 4), callee="twice"))
    assert_allclose(main(np.array([-2.0, 1.5]), 1.0, 3.0, 2, 1.0), 72 * np.array([-2, 1.5]) ** 7)


def test_the_buffer_example_of_the_page():
    main = reverse(SQUARE.replace("attributes {\n", "attributes {"), "dup dup", callee="square")
    x, dx, y, dy = np.array([[3.0], [1], [0], [10]])
    main(x, dx, y, dy)
    assert_array_equal([dx, y, dy], [[61], [9], [0]])


def test_a_tablegen_op_on_tensors_is_batched_whole(tmp_path):
    (tmp_path / "pow.td").write_text(TABLEGEN)
    custom.load_rules(tmp_path / "pow.td")
    source = re.sub(r"%f\d = .*\n", "", tower(OP)).replace("f64", "tensor<2xf64>")
    module = enzyme_mlir.parse(ask_batch(source, [3], shared=(2,)), allow_unregistered=True)
    differentiate.expand(module.operation)
    text = enzyme_mlir.to_text(module)
    assert re.search(
        r'"my.pow"\(.*\) : \(tensor<3x2xf64>, tensor<3x2xf64>\) -> tensor<3x2xf64>', text
    )


def test_tablegen_replaces_built_in_rules_and_keeps_names_as_data(tmp_path):
    (tmp_path / "r.td").write_text("""include "Common.td"
    def : Elementwise<"math.round", (Operands $x), [(Just Seed)]>;
    def : Elementwise<"my.a\\"); raise SystemExit #\\n", (Operands $import), [(Mul Seed, $import)]>;
    def : Inactive<"math.sin">;""")
    custom.load_rules(tmp_path / "r.td")
    source = """func.func @f(%x: f64) -> f64 {
      %a = math.round %x : f64
      %b = math.sin %x : f64
      %y = arith.addf %a, %b : f64
      return %y : f64
    }"""
    assert forward(source, "dup", "dupnoneed")(0.25, 3.0) == 3
    assert 'my.a"); raise SystemExit #\n' in Forward.rules


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('def : Elementwise<"my.pow", (Operands $x), [(Just Seed)]>;', "is for an op that takes 1"),
        (
            'def : Elementwise<"my.pow", (Operands $x, $y), [(Mul Seed), (Zero)]>;',
            "raised TypeError",
        ),
        ('def : Elementwise<"my.pow", (Operands $x), [(Mul Seed, Seed)]>;', "not linear in Seed"),
        ('def : Elementwise<"scf.if", (Operands $x), [(Just Seed)]>;', "cannot have a custom rule"),
        ('def Odd : Helper<"__class__">; def : Inactive<"a.b">;', "not a method of Algebra"),
        ("def : Missing;", "Couldn't find class"),
    ],
)
def test_faults_in_tablegen_are_located(tmp_path, text, message):
    (tmp_path / "r.td").write_text(f'include "Common.td"\n{text}')
    with pytest.raises(enzyme_mlir.Error, match=message) as raised:
        custom.load_rules(tmp_path / "r.td")
        forward(tower(OP), "dup const const", "dup")
    assert raised.value.position is not None


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: custom.forward(), "give one of 'op' and 'callee'"),
        (lambda: custom.forward(op="pow"), "a name with its dialect"),
        (lambda: custom.reverse(callee="@pow"), "without its '@'"),
        (lambda: custom.reverse(callee="pow", readonly=0), "readonly must list"),
        (lambda: custom.allocator("get", None), "free must be the name of a function"),
        (lambda: custom.load_rules(3), "path must be a path, not int"),
    ],
)
def test_a_rule_that_could_never_fire_is_refused(misuse, message):
    with pytest.raises(enzyme_mlir.Error, match=message):
        misuse()


def test_faults_in_plugins_are_errors(tmp_path, capsys):
    (tmp_path / "bad.py").write_text("\n1 / 0")
    for plugin, message in (
        (f"{tmp_path}/bad.py", f"ZeroDivisionError: division by zero ({tmp_path}/bad.py:2)"),
        ("no_such_module", "No module named 'no_such_module'"),
    ):
        assert opt.main(["--plugin", plugin]) == 1
        assert message in capsys.readouterr().err


def test_an_entry_point_is_loaded_without_a_flag(tmp_path):
    (tmp_path / "my_rules.py").write_text(PYTHON.replace('callee="pow"', 'callee="mine"'))
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[enzyme_mlir.plugins]\nmine = my_rules\n")
    source = "func.func private @mine(f64, f64) -> f64" + tower(CALL.replace("pow", "mine"))
    done = subprocess.run(
        [Path(sys.executable).with_name("enzyme-opt"), "--enzyme"],
        input=ask(source, "fwddiff", "const dup const", "dup"),
        env={"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "math.log" in done.stdout, done.stderr


def first_element(buffer, stored=None):
    zero = ir.Operation.create(
        "arith.constant",
        [ir.IndexType.get()],
        [],
        {"value": ir.IntegerAttr.get(ir.IndexType.get(), 0)},
    ).result
    if stored is None:
        return ir.Operation.create("memref.load", [ir.F64Type.get()], [buffer, zero]).result
    return ir.Operation.create("memref.store", [], [stored, buffer, zero])


@pytest.mark.parametrize(
    ("after", "attributes", "returns", "facts"),
    [
        ("", "", "activenoneed", (False, False, False)),
        (f"memref.store %f1, %x[%c0] : {M}", "", "active", (True, True, False)),
        (
            f"memref.store %f1, %x[%c0] : {M}",
            "attributes {no_inline}",
            "active",
            (True, True, True),
        ),
    ],
)
def test_what_a_handler_is_told(after, attributes, returns, facts):
    seen = []

    @custom.reverse(callee="cube", readonly=[0])
    def cube(r, op):
        (x,), e = op.operands, r.algebra
        seen.append((r.is_overwritten(x), r.is_needed(op.result), r.is_split))
        with r.augmented():
            early = first_element(x)
        slope = e.mul(e.mul(early, first_element(r.primal(x))), 3)
        term = e.times(r.take_dense(op.result), slope)
        first_element(r.shadow(x), e.plus(first_element(r.shadow(x)), term))

    source = program(f"""
    func.func private @cube(%x: {M}) -> f64 {{
      return %f5 : f64
    }}
    func.func private @inner(%x: {M}) -> f64 {attributes} {{
      %y = call @cube(%x) : ({M}) -> f64
      return %y : f64
    }}
    func.func @f(%x: {M}) -> f64 {{
      %y = call @inner(%x) : ({M}) -> f64
      {after}
      return %y : f64
    }}""")
    dx = np.zeros((2, 1))
    reverse(source, "dup", returns, 2)(np.array([2.0]), dx, np.array([1.0, 10]))
    assert_array_equal(dx, [[12], [120]])
    assert seen == [facts]


def test_a_handler_may_replace_the_primal():
    @custom.forward(op="my.pow")
    def as_product(f, op):
        x, y = op.operands
        f.replace_primal(op, [f.algebra.mul(x, y)])
        f.set_shadow(op.result, f.algebra.times(f.dense(x), y))

    module = enzyme_mlir.parse(tower(OP), allow_unregistered=True)
    flags = "enzyme-wrap{infn=f argTys=enzyme_dup,enzyme_const,enzyme_const retTys=enzyme_dup}"
    with module.context:
        enzyme_mlir.add_passes(manager := PassManager(), flags)
        manager.run(module.operation)
    assert enzyme_mlir.compile(module)["f"](2.0, 1.0, 3.0, 2) == (18, 9)
    with pytest.raises(enzyme_mlir.Error, match=r"no reverse rule for 'my\.pow'"):
        reverse(tower(OP), "active const const", "active")


POOL = program(f"""
memref.global "private" @live : memref<2xindex> = dense<0>
func.func private @note(%which: index) {{
  %live = memref.get_global @live : memref<2xindex>
  %old = memref.load %live[%which] : memref<2xindex>
  %new = arith.addi %old, %c1 : index
  memref.store %new, %live[%which] : memref<2xindex>
  return
}}
func.func @counts() -> (index, index) {{
  %live = memref.get_global @live : memref<2xindex>
  %got = memref.load %live[%c0] : memref<2xindex>
  %put = memref.load %live[%c1] : memref<2xindex>
  return %got, %put : index, index
}}
func.func private @get(%n: index) -> {M} {{
  call @note(%c0) : (index) -> ()
  %b = memref.alloc(%n) : {M}
  linalg.fill ins(%f5 : f64) outs(%b : {M})
  return %b : {M}
}}
func.func private @put(%b: {M}) {{
  call @note(%c1) : (index) -> ()
  memref.dealloc %b : {M}
  return
}}
func.func @f(%x: f64, %n: index) -> f64 {{
  %first = call @get(%c2) : (index) -> {M}
  memref.store %x, %first[%c1] : {M}
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%b = %first) -> {M} {{
    %next = func.call @get(%c2) : (index) -> {M}
    %a = memref.load %b[%c1] : {M}
    %p = arith.mulf %a, %x : f64
    memref.store %p, %next[%c1] : {M}
    func.call @put(%b) : ({M}) -> ()
    scf.yield %next : {M}
  }}
  %own = call @get(%c1) : (index) -> {M}
  %v = memref.load %last[%c1] : {M}
  memref.store %v, %own[%c0] : {M}
  %y = memref.load %own[%c0] : {M}
  call @put(%last) : ({M}) -> ()
  call @put(%own) : ({M}) -> ()
  return %y : f64
}}""")


@pytest.mark.parametrize(("width", "allocations"), [(1, 8), (3, 4)])
@pytest.mark.parametrize("op", ["fwddiff", "autodiff"])
def test_shadows_come_from_the_named_allocator_and_go_back(op, width, allocations):
    custom.allocator("get", "put")
    how = "dup" if op == "fwddiff" else "active"
    compiled = enzyme_mlir.compile(ask(POOL, op, f"{how} const", f"{how}noneed", width))
    seed = np.arange(1.0, 1 + width) if width > 1 else 1.0
    arguments = (2.0, seed, 2) if op == "fwddiff" else (2.0, 2, seed)
    assert_array_equal(compiled["main"](*arguments), 12 * seed)
    assert compiled["counts"]() == (allocations, allocations)


@pytest.mark.parametrize("op", ["fwddiff", "autodiff"])
def test_an_allocator_of_bytes(op):
    custom.allocator("valloc", "free")
    source = """
    llvm.func @valloc(i64) -> !llvm.ptr
    llvm.func @free(!llvm.ptr)
    func.func @f(%x: f64) -> f64 {
      %size = arith.constant 8 : i64
      %p = llvm.call @valloc(%size) : (i64) -> !llvm.ptr
      llvm.store %x, %p : f64, !llvm.ptr
      %a = llvm.load %p : !llvm.ptr -> f64
      llvm.call @free(%p) : (!llvm.ptr) -> ()
      %y = arith.mulf %a, %a : f64
      return %y : f64
    }"""
    how = "dup" if op == "fwddiff" else "active"
    source = ask(source, op, how, f"{how}noneed")
    compiled = enzyme_mlir.compile(source)
    derivative = compiled.text().partition("diffef(%arg0: ")[2]
    assert [derivative.count(f"call @{x}") for x in ("valloc", "free")] == [2, 2]
    assert compiled["main"](3.0, 1.0) == 6
