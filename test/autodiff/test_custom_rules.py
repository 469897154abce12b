"""Rules that functions name in attributes. Most differ from the body, to show that they ran."""

import re

import numpy as np
import pytest
from asking import ask, ask_batch, expanded, forward, program, reverse, run
from mlir import ir
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir
from enzyme_mlir.cli import opt
from enzyme_mlir.passes import differentiate

FORWARD = "enzyme.forward_rule = @tangent"
PAIR = "enzyme.augmented_rule = @augmented, enzyme.reverse_rule = @adjoint"
KINDS = [FORWARD, PAIR, f"{FORWARD}, {PAIR}"]
IDS = ["forward", "pair", "both"]
M = "memref<?xf64>"


def cube(kind="f64", rules=KINDS[2]):
    """`@g` is x^3 behind a barrier, so that only its rules give it a derivative."""
    return f"""
    func.func private @g(%x: {kind}) -> {kind} attributes {{{rules}}} {{
      %a = arith.mulf %x, %x : {kind}
      %b = arith.mulf %a, %x : {kind}
      %y = enzyme.ignore_derivatives %b : {kind} -> {kind}
      return %y : {kind}
    }}
    func.func private @tangent(%x: {kind}, %dx: {kind}) -> ({kind}, {kind}) {{
      %y = call @g(%x) : ({kind}) -> {kind}
      %s = arith.mulf %x, %x : {kind}
      %dy = call @adjoint(%s, %dx) : ({kind}, {kind}) -> {kind}
      return %y, %dy : {kind}, {kind}
    }}
    func.func private @augmented(%x: {kind}) -> ({kind}, {kind}) {{
      %y = call @g(%x) : ({kind}) -> {kind}
      %s = arith.mulf %x, %x : {kind}
      return %y, %s : {kind}, {kind}
    }}
    func.func private @adjoint(%s: {kind}, %dy: {kind}) -> {kind} {{
      %a = arith.addf %s, %s : {kind}
      %b = arith.addf %a, %s : {kind}
      %dx = arith.mulf %dy, %b : {kind}
      return %dx : {kind}
    }}
    """


def twice(kind="f64", attributes=""):
    """`@f` is x^9, by a loop with a run-time bound."""
    return program(f"""
    func.func private @step(%x: {kind}) -> {kind} {attributes} {{
      %y = func.call @g(%x) : ({kind}) -> {kind}
      return %y : {kind}
    }}
    func.func @f(%x: {kind}, %n: index) -> {kind} {{
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%v = %x) -> {kind} {{
        %w = func.call @step(%v) : ({kind}) -> {kind}
        scf.yield %w : {kind}
      }}
      return %y : {kind}
    }}""")


@pytest.mark.parametrize("rules", KINDS, ids=IDS)
@pytest.mark.parametrize("attributes", ["", "attributes {no_inline}"])
def test_reverse_in_a_loop_at_a_width(rules, attributes):
    source = cube(rules=rules) + twice(attributes=attributes)
    main = reverse(source, "active const", "active", width=3)
    y, dx = main(2.0, 2, np.array([1.0, 0, -10]))
    assert (y, *dx) == (512, 2304, 0, -23040)
    assert_array_equal(main(2.0, 0, np.ones(3))[1], 1)


@pytest.mark.parametrize(
    ("rules", "kind"), [(KINDS[0], "tensor<2xf64>"), (KINDS[2], "tensor<?xf64>")]
)
def test_tensors_to_second_order(rules, kind):
    source = cube(kind, rules) + twice(kind)
    enzyme_mlir.check_derivatives(source, "f", np.array([0.9, -1.1]), 2, order=2)


def test_the_pair_serves_reverse_over_reverse():
    source = ask(cube(rules=PAIR) + twice(), "autodiff", "active const", "active", name="once")
    main = reverse(source, "active const const", "activenoneed activenoneed", callee="once")
    assert main(2.0, 2, 1.0, 1.0, 10.0) == 9 * 2**8 + 10 * 72 * 2**7


def test_with_only_the_pair_forward_mode_uses_the_body():
    source = cube(rules=PAIR).replace(
        "%y = enzyme.ignore_derivatives %b : f64 -> f64", "%y = arith.negf %b : f64"
    )
    assert forward(source, "dup", "dup", callee="g")(2.0, 1.0) == (-8, -12)


def test_a_batch_keeps_the_rule_for_a_later_pass(tmp_path):
    source = ask_batch(cube(), [2], callee="g", name="many")
    first, second = tmp_path / "a.mlir", tmp_path / "b.mlir"
    first.write_text(ask(source, "autodiff", "active", "activenoneed", callee="many"))
    flags = ["--inline", "--symbol-dce", "--enzyme-batch", "--inline", "--symbol-dce"]
    assert opt.main([*flags, str(first), "-o", str(second)]) == 0
    assert_array_equal(run(second)(np.array([1.0, 2]), np.array([1.0, 10])), [3, 120])


def test_in_a_linalg_body_and_a_checkpointed_loop():
    source = cube() + program("""
    func.func @f(%x: tensor<2xf64>, %n: index) -> tensor<2xf64> {
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%v = %x) -> tensor<2xf64> {
        %w = linalg.map ins(%v : tensor<2xf64>) outs(%v : tensor<2xf64>) (%a: f64, %o: f64) {
          %b = func.call @g(%a) : (f64) -> f64
          linalg.yield %b : f64
        }
        scf.yield %w : tensor<2xf64>
      } {enzyme.enable_checkpointing = true}
      return %y : tensor<2xf64>
    }""")
    enzyme_mlir.check_derivatives(source, "f", np.array([0.98, -1.01]), 3)


def test_a_linear_rule_may_call_its_own_function():
    source = program("""
    func.func @f(%x: f64) -> f64 attributes {enzyme.forward_rule = @tangent} {
      %y = arith.mulf %x, %f3 : f64
      return %y : f64
    }
    func.func private @tangent(%x: f64, %dx: f64) -> (f64, f64) {
      %y = call @f(%x) : (f64) -> f64
      %dy = call @f(%dx) : (f64) -> f64
      return %y, %dy : f64, f64
    }""")
    enzyme_mlir.check_derivatives(source, "f", 2.0, order=2)


def each(body):
    return f"%n = memref.dim %x, %c0 : {M}\nscf.for %i = %c0 to %n step %c1 {{\n{body}\n}}"


def product(rules=KINDS[2]):
    """`@g` is `z = x * y` behind a barrier."""
    three = f"({M}, {M}, {M}) -> ()"
    return program(f"""
    func.func private @g(%x: {M}, %y: {M}, %z: {M}) attributes {{{rules}}} {{
      {
        each(f'''%a = memref.load %x[%i] : {M}
      %b = memref.load %y[%i] : {M}
      %p = arith.mulf %a, %b : f64
      %q = enzyme.ignore_derivatives %p : f64 -> f64
      memref.store %q, %z[%i] : {M}''')
    }
      return
    }}
    func.func private @tangent(%x: {M}, %dx: {M}, %y: {M}, %dy: {M}, %z: {M}, %dz: {M}) {{
      linalg.fill ins(%f0 : f64) outs(%dz : {M})
      call @add_product(%dx, %y, %dz) : {three}
      call @add_product(%x, %dy, %dz) : {three}
      call @g(%x, %y, %z) : {three}
      return
    }}
    func.func private @augmented(%x: {M}, %y: {M}, %z: {M}) -> ({M}, {M}) {{
      call @g(%x, %y, %z) : {three}
      return %x, %y : {M}, {M}
    }}
    func.func private @adjoint(%x: {M}, %y: {M}, %dx: {M}, %dy: {M}, %dz: {M}) {{
      call @add_product(%y, %dz, %dx) : {three}
      call @add_product(%x, %dz, %dy) : {three}
      linalg.fill ins(%f0 : f64) outs(%dz : {M})
      return
    }}
    func.func private @add_product(%x: {M}, %y: {M}, %z: {M}) {{
      {
        each(f'''%a = memref.load %x[%i] : {M}
      %b = memref.load %y[%i] : {M}
      %c = memref.load %z[%i] : {M}
      %p = arith.mulf %a, %b : f64
      %s = arith.addf %c, %p : f64
      memref.store %s, %z[%i] : {M}''')
    }
      return
    }}
    """)


def user(after, times="%c1"):
    return program(f"""
    func.func @f(%x: {M}, %y: {M}, %z: {M}) {{
      scf.for %t = %c0 to {times} step %c1 {{
        func.call @g(%x, %y, %z) : ({M}, {M}, {M}) -> ()
        {after}
      }}
      return
    }}""")


@pytest.mark.parametrize("rules", KINDS[::2], ids=IDS[::2])
def test_buffers_that_are_overwritten_in_a_loop(rules):
    source = product(rules) + user(f"memref.copy %z, %x : {M} to {M}", times="%c2")
    point = np.array([[1.5, -2], [0.5, 3], [7, 8]])
    enzyme_mlir.check_derivatives(source, "f", *point, order=1 + (rules != FORWARD))


@pytest.mark.parametrize("rules", KINDS[::2], ids=IDS[::2])
def test_a_constant_buffer_adds_nothing_even_against_infinity(rules):
    x, y, z, dz = np.array([2.0]), np.array([np.inf]), np.zeros(1), np.zeros(1)
    forward(product(rules), "const dup dup", callee="g")(x, y, np.ones(1), z, dz)
    assert dz == 2
    reverse(product(rules), "const dup dup", callee="g")(x, y, dy := np.ones(1), z, dz)
    assert (dy, dz) == (5, 0)


def count(text, op):
    return len(re.findall(rf"\b{re.escape(op)}\b", text))


@pytest.mark.parametrize(
    ("overwritten", "copies"), [("", 0), ("%y", 0), ("%x", 1)], ids=["none", "unneeded", "needed"]
)
def test_an_input_is_copied_only_if_overwritten_and_needed(overwritten, copies):
    after = overwritten and f"memref.store %f1, {overwritten}[%c0] : {M}"
    source = ask(product() + user(after), "autodiff", "const dup dup")
    text = expanded(re.sub(rf"(%a\d: {re.escape(M)})", r"\1 {llvm.noalias}", source))
    assert count(text, "enzyme.read") == count(text, "memref.alloc") == copies
    assert count(text, "arith.mulf") == 1


def test_the_field_case_of_a_buffer_allocated_in_each_iteration():
    source = program("""
    func.func private @sq(%b: memref<1xf64>) -> f64 attributes {RULES} {
      %a = memref.load %b[%c0] : memref<1xf64>
      %p = arith.mulf %a, %a : f64
      %y = enzyme.ignore_derivatives %p : f64 -> f64
      return %y : f64
    }
    func.func private @augmented(%b: memref<1xf64>) -> (f64, memref<1xf64>, memref<f64>) {
      %y = call @sq(%b) : (memref<1xf64>) -> f64
      %two = memref.alloc() : memref<f64>
      memref.store %f2, %two[] : memref<f64>
      return %y, %b, %two : f64, memref<1xf64>, memref<f64>
    }
    func.func private @adjoint(%b: memref<1xf64>, %two: memref<f64>, %db: memref<1xf64>, %dy: f64) {
      %a = memref.load %b[%c0] : memref<1xf64>
      %k = memref.load %two[] : memref<f64>
      %old = memref.load %db[%c0] : memref<1xf64>
      %slope = arith.mulf %a, %k : f64
      %new = math.fma %slope, %dy, %old : f64
      memref.store %new, %db[%c0] : memref<1xf64>
      return
    }
    func.func @f(%x: f64) -> f64 {
      %y = scf.for %i = %c1 to %c4 step %c1 iter_args(%s = %f0) -> f64 {
        %b = memref.alloc() : memref<1xf64>
        %n = arith.index_cast %i : index to i64
        %k = arith.sitofp %n : i64 to f64
        %v = arith.mulf %k, %x : f64
        memref.store %v, %b[%c0] : memref<1xf64>
        %q = func.call @sq(%b) : (memref<1xf64>) -> f64
        memref.dealloc %b : memref<1xf64>
        %t = arith.addf %s, %q : f64
        scf.yield %t : f64
      }
      return %y : f64
    }""").replace("RULES", PAIR)
    assert reverse(source, "active", "active")(3.0, 1.0) == (126, 84)
    assert_array_equal(
        reverse(source, "active", "activenoneed", 2)(3.0, np.array([1.0, 10])), [84, 840]
    )
    text = expanded(ask(source, "autodiff", "active", "active"))
    assert count(text, "memref.alloc") == count(text, "memref.dealloc")


EXTERNAL = f"""
func.func private @g({M} {{enzyme.readonly}}) -> f64 attributes {{{FORWARD}, {PAIR}}}
func.func private @tangent({M}, {M}) -> (f64, f64)
func.func private @augmented({M}) -> (f64, {M})
func.func private @adjoint({M}, {M}, f64)
func.func @f(%x: {M}) -> f64 {{
  %y = call @g(%x) : ({M}) -> f64
  return %y : f64
}}"""


def test_rules_without_bodies_run_once_for_each_lane():
    text = expanded(ask(EXTERNAL, "fwddiff", "dup", "dup"))
    assert (count(text, "call @tangent"), count(text, "call @g")) == (1, 0)
    for op, returns, once, each_lane in [
        ("fwddiff", "dup", "g", "tangent"),
        ("autodiff", "active", "augmented", "adjoint"),
    ]:
        text = expanded(ask(EXTERNAL, op, "dup", returns, width=5))
        assert re.search(rf"^    %\S+ = call @{once}\(", text, re.MULTILINE)
        assert re.search(rf"scf.for .* to %c5 [^}}]*call @{each_lane}\(", text)


def test_the_calls_of_external_rules_give_right_values_once_linked():
    whole = product() + user("")
    bare = re.sub(
        r"(@(?:tangent|augmented|adjoint)\(.*) \{\n(?:.|\n)*?return.*\n *\}", r"\1", whole
    )
    source = ask(bare, "autodiff", "dup const dup", width=3)
    module = enzyme_mlir.parse(source)
    differentiate.expand(module.operation)
    defined = ir.SymbolTable(enzyme_mlir.parse(whole, context=module.context).operation)
    table = ir.SymbolTable(module.operation)
    for name in ("tangent", "augmented", "adjoint"):
        assert not table[name].regions[0].blocks
        table.erase(table[name])
        defined[name].clone(ir.InsertionPoint(module.body))
    dx, dz = np.zeros((3, 2)), np.arange(6.0).reshape(3, 2)
    run(module)(np.ones(2), dx, np.array([2.0, 10]), np.zeros(2), dz)
    assert_array_equal([dx, dz], [[[0, 10], [4, 30], [8, 50]], np.zeros((3, 2))])


RETURNED = program(f"""
func.func private @g(%x: f64) -> {M} attributes {{{FORWARD}}} {{
  %b = memref.alloc(%c1) : {M}
  memref.store %x, %b[%c0] : {M}
  return %b : {M}
}}
func.func private @tangent(%x: f64, %dx: f64) -> ({M}, {M}) {{
  %b = call @g(%x) : (f64) -> {M}
  %db = memref.alloc(%c1) : {M}
  %d = arith.mulf %dx, %f5 : f64
  memref.store %d, %db[%c0] : {M}
  return %b, %db : {M}, {M}
}}
func.func @f(%x: f64) -> f64 {{
  %b = call @g(%x) : (f64) -> {M}
  %y = memref.load %b[%c0] : {M}
  memref.dealloc %b : {M}
  return %y : f64
}}""")


def test_a_forward_rule_may_return_buffers():
    assert_array_equal(forward(RETURNED, "dup", "dupnoneed", 2)(1.0, np.array([1.0, 2])), [5, 10])


def test_remove_dead_values_is_refused(tmp_path, capsys):
    (tmp_path / "a.mlir").write_text(EXTERNAL)
    assert opt.main(["--remove-dead-values", str(tmp_path / "a.mlir")]) == 1
    assert "cannot run on a function that names a rule" in capsys.readouterr().err


REFUSALS = {
    "does not know of atomic_add": ask(
        EXTERNAL, "autodiff", "dup", "active", more="atomic_add = true"
    ),
    "returns an active buffer": ask(RETURNED, "autodiff", "active", "active"),
    "writes primal memory, so only width 1 works": ask(
        EXTERNAL.replace(" {enzyme.readonly}", ""), "fwddiff", "dup", "dup", width=2
    ),
    "@g has no body and no forward rule": ask(
        EXTERNAL.replace(f"{FORWARD}, ", ""), "fwddiff", "dup", "dup"
    ),
    "none can be derived from its forward rule": ask(
        EXTERNAL.replace(f", {PAIR}", ""), "autodiff", "dup", "active"
    ),
    "expected the signature (memref<?xf64>, memref<?xf64>) -> (f64, f64)": EXTERNAL.replace(
        "-> (f64, f64)", "-> f64"
    ),
    "expected the signature (memref<?xf64>, memref<?xf64>, f64) -> ()": EXTERNAL.replace(
        f"{M}, f64)", "f64)"
    ),
    "with what it saves after the results": EXTERNAL.replace(f"(f64, {M})", f"(f32, {M})"),
    "a reverse rule is a pair": EXTERNAL.replace(", enzyme.reverse_rule = @adjoint", ""),
    "'lost' does not name a func.func": EXTERNAL.replace("= @tangent", "= @lost"),
    "must name another 'func.func'": EXTERNAL.replace("= @tangent", '= "tangent"'),
    "belongs on a 'func.func'": EXTERNAL.replace("@g(%x)", f"@g(%x) {{{FORWARD}}}"),
    "'arith.mulf' is not linear in the shadows": ask(
        cube(rules=FORWARD).replace("%dy, %b", "%dy, %dy"),
        "autodiff",
        "active",
        "active",
        callee="g",
    ),
    "lets a shadow reach a primal result": ask(
        cube().replace("return %y, %dy", "return %dy, %dy"), "fwddiff", "dup", "dup", 2, callee="g"
    ),
    "uses the active global @state": ask(
        cube().replace(
            "%a = arith.mulf %x",
            "%m = memref.get_global @state : memref<f64>\n"
            "%v = memref.load %m[] : memref<f64>\n%a = arith.mulf %v",
        )
        + """
        memref.global @state : memref<f64> = dense<0.0>
        func.func @f(%x: f64) -> f64 {
          %m = memref.get_global @state : memref<f64>
          memref.store %x, %m[] : memref<f64>
          %y = call @g(%x) : (f64) -> f64
          return %y : f64
        }""",
        "autodiff",
        "active",
        "active",
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_are_located(message):
    with pytest.raises(enzyme_mlir.Error, match=re.escape(message)) as raised:
        expanded(REFUSALS[message])
    assert raised.value.position is not None


def test_a_transposed_rule_refuses_overlapping_buffers_at_run_time():
    main = reverse(product(FORWARD), "dup const dup", callee="g")
    x, dx = np.ones(2), np.ones(2)
    with pytest.raises(enzyme_mlir.Error, match="overlap"):
        main(x, dx, np.ones(2), x, dx)
    assert_allclose(x, 1)
