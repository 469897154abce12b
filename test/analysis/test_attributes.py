"""Each attribute in the definition of an op is accounted for, and each refusal is located."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from rule_tables import TABLES

import enzyme_mlir
import enzyme_mlir.autodiff.rules
from enzyme_mlir.analysis import attributes
from enzyme_mlir.analysis.attributes.attribute_table import ACCOUNTS, COPIED, account_of
from enzyme_mlir.autodiff.stablehlo.raise_values import RAISED
from enzyme_mlir.codegen import legalize
from enzyme_mlir.dialect import jaxlib, marks
from enzyme_mlir.dialect.generated_ops import VIEWS

PROPERTIES = {
    "affine.linearize_index": "disjoint",
    "llvm.getelementptr": "noWrapFlags",
    **{f"llvm.{name}": "overflowFlags" for name in ("add", "mul", "shl", "sub", "trunc")},
}
"""What MLIR's `.td` files declare as native properties, which the generated classes leave out."""
WITH_CODE = {
    *(name for x in TABLES.values() for name in x),
    *legalize._REWRITES,
    *RAISED,
}


def definitions(dialect):
    """Return the attributes of each op, from the classes that were generated from its TableGen."""
    package = "jaxlib.mlir" if dialect in jaxlib.DIALECTS else "mlir"
    text = Path(find_spec(f"{package}.dialects._{dialect}_ops_gen").origin).read_text()
    found = {}
    for view in text.split("\nclass "):
        if name := re.search(r'OPERATION_NAME = "(.*)"', view):
            names = found.setdefault(name[1], set(PROPERTIES.get(name[1], "").split()))
            names.update(re.findall(r'attributes\["(\w+)"\]', view))
    return found


@pytest.mark.parametrize("dialect", sorted(attributes.DIALECTS))
def test_every_attribute_of_every_op_is_accounted_for(dialect):
    defined = definitions(dialect)
    assert defined
    assert not [
        f"{op} {name}"
        for op in sorted(defined.keys() - COPIED)
        for name in defined[op].difference(attributes.SEGMENT_SIZES)
        if account_of(op, name) is None
    ]
    if dialect not in jaxlib.DIALECTS:  # Whose ops depend on the version.
        listed = {x for x in (*ACCOUNTS, *COPIED) if x.startswith(f"{dialect}.")}
        assert listed <= {*defined, f"{dialect}.*"}


def test_an_op_with_a_rule_or_a_lowering_is_in_the_table():
    assert not WITH_CODE & COPIED
    dialects = {name.partition(".")[0] for name in WITH_CODE if not name.startswith("@")}
    assert dialects - {"enzyme"} <= attributes.DIALECTS


def test_every_mark_that_we_make_can_be_read_again():
    constants = {
        node.value
        for path in Path(enzyme_mlir.__file__).parent.rglob("*.py")
        for line in re.findall(r'^[A-Z_, ]+ = ("enzyme\..*")$', path.read_text(), re.MULTILINE)
        for node in ast.walk(ast.parse(line))
        if isinstance(node, ast.Constant)
    }
    targets = "code end jax lane_max saved unreduced_add"
    no_marks = {f"enzyme.{x}" for x in f"{targets} launch pin probe reinterpret".split()}
    assert not constants - {*VIEWS, *no_marks, *marks.PLACES, *marks.INTERNAL}


def gradient_of(body, rest=""):
    """Return `@f(%x) -> %y`, which has `%x` at `%p` too, and its value and gradient as `@main`."""
    return f"""func.func @f(%x: f64) -> f64 {{
      %one = llvm.mlir.constant(1 : i64) : i64
      %p = llvm.alloca %one x f64 : (i64) -> !llvm.ptr
      llvm.store %x, %p : f64, !llvm.ptr
      {body}
      return %y : f64
    }}
    {rest}
    func.func @main(%x: f64, %dy: f64) -> (f64, f64) {{
      %r:2 = enzyme.autodiff @f(%x, %dy) {{activity = [#enzyme<activity enzyme_active>],
        ret_activity = [#enzyme<activity enzyme_active>]}} : (f64, f64) -> (f64, f64)
      return %r#0, %r#1 : f64, f64
    }}"""


SQUARE_IN_PLACE = """\
func.func private @g(%p: !llvm.ptr {llvm.byval = f64, llvm.align = 64}) -> f64 {
  %v = llvm.load %p : !llvm.ptr -> f64
  %w = arith.mulf %v, %v : f64
  llvm.store %w, %p : f64, !llvm.ptr
  return %w : f64
}"""
BY_VALUE = """%w = func.call @g(%p) : (!llvm.ptr) -> f64
%v = llvm.load volatile %p {tag = "mine", my.tag} : !llvm.ptr -> f64
%y = arith.addf %v, %w : f64"""


def test_an_argument_by_value_is_copied():
    program = enzyme_mlir.compile(gradient_of(BY_VALUE, SQUARE_IN_PLACE))
    assert (program["f"](3.0), program["main"](3.0, 1.0)) == (12, (12, 7))


@pytest.mark.parametrize(
    ("body", "rest", "target", "message"),
    [
        (
            """%v = llvm.load volatile %p : !llvm.ptr -> f64
            %y = llvm.load %p atomic acquire {alignment = 8} : !llvm.ptr -> f64""",
            "",
            "cpu",
            r":6:18: .*differentiate 'llvm.load', for its attribute 'ordering'",
        ),
        (
            '%y = llvm.call @g(%x) ["deopt"(%x : f64)] : (f64) -> f64',
            "llvm.func @g(%x: f64) -> f64 { llvm.return %x : f64 }",
            "cpu",
            r":5:12: .*batch 'llvm.call', for its attribute 'op_bundle",
        ),
        (
            "%y = llvm.intr.experimental.constrained.sitofp %one upward ignore : i64 to f64",
            "",
            "cpu",
            r":5:12: .*for the CPU, for its attribute 'roundingmode'",
        ),
        (BY_VALUE, SQUARE_IN_PLACE, "cuda", r":10:5: .*for the GPU, for its attribute 'arg_attrs'"),
        (
            "%y = arith.negf %x : f64",
            """func.func private @__enzyme_autodiff()
            func.func @g() { call @__enzyme_autodiff() : () -> () return }""",
            "cpu",
            r":9:30: .*calls of @__enzyme_autodiff",
        ),
    ],
)
def test_refusal(body, rest, target, message):
    with pytest.raises(enzyme_mlir.Error, match=message):
        enzyme_mlir.compile(gradient_of(body, rest), target=target)


@pytest.mark.parametrize(
    ("op", "name", "body"),
    [
        ("llvm.load", "volatile_", "%y = llvm.load volatile %p : !llvm.ptr -> f64"),
        (
            "stablehlo.reverse",
            "dimensions",
            """%t = "tensor.splat"(%x) : (f64) -> tensor<f64>
            %r = stablehlo.reverse %t, dims = [] : tensor<f64>
            %y = "tensor.extract"(%r) : (tensor<f64>) -> f64""",
        ),
    ],
)
def test_an_attribute_that_the_table_lacks_is_refused(op, name, body, monkeypatch):
    monkeypatch.delitem(ACCOUNTS[op], name)
    monkeypatch.setattr(attributes, "_accounts", {})
    with pytest.raises(enzyme_mlir.Error, match=f"'{op}', for its attribute '{name}'"):
        enzyme_mlir.compile(gradient_of(body), target="xla")
