"""Our passes in a user's own pass manager, and the values that rewritten programs give."""

from pathlib import Path

import numpy as np
import pytest
from mlir import ir
from mlir.passmanager import PassManager

import enzyme_mlir
from enzyme_mlir import Error, add_passes, parse, to_text

LIT = Path(__file__).parent


def transformed(name: str, pipeline: str) -> str:
    module = parse((LIT / name).read_bytes(), name)
    manager = PassManager("builtin.module", module.context)
    manager.add("canonicalize")
    add_passes(manager, pipeline)
    manager.add("cse")
    manager.run(module.operation)
    return to_text(module)


def test_passes_run_among_the_users_own() -> None:
    text = transformed("postpasses.mlir", "enzyme,inline,func.func(enzyme-simplify-math)")
    assert "math.cos" in text
    assert "fwddiff" not in text


def test_a_bad_pipeline_is_refused_when_added() -> None:
    with pytest.raises(Error, match="unknown pass or option 'enzym'"):
        add_passes(PassManager("builtin.module", ir.Context()), "enzym")


def test_a_module_that_mlir_parsed() -> None:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(
        """module @kept attributes {a.b} {
          func.func @f(%x: f64) -> f64 { return %x : f64 }
          func.func @main(%x: tensor<2xf64>) -> tensor<2xf64> {
            %y = "enzyme.batch"(%x) <{fn = @f, batch_shape = array<i64: 2>}>
                : (tensor<2xf64>) -> tensor<2xf64>
            return %y : tensor<2xf64>
          }
        }""",
        context,
    )
    manager = PassManager("builtin.module", context)
    add_passes(manager, "enzyme-lower-to-llvm")
    manager.run(module.operation)
    assert to_text(module).startswith("module @kept attributes {a.b")
    assert "llvm.func @main(" in to_text(module)


def test_the_manager_must_be_for_modules() -> None:
    module = parse("func.func private @f()")
    manager = PassManager("func.func", module.context)
    add_passes(manager, "cse")
    with pytest.raises(Error, match="need a pass manager for modules"):
        manager.run(module.body.operations[0])


def test_a_refusal_reaches_the_caller() -> None:
    with pytest.raises(Error, match=r"stock\.mlir:\d+:\d+: error: remove-dead-values"):
        transformed("stock.mlir", "remove-dead-values")


@pytest.mark.parametrize(
    "pipeline",
    ["cse", "hoist-enzyme-regions", "outline-enzyme-regions,inline-enzyme-regions,inline"],
)
def test_regions_keep_their_value(pipeline: str) -> None:
    main = enzyme_mlir.compile(transformed("regions.mlir", pipeline))["main"]
    x, k, loaded = 0.3, 0.2, 1.5
    assert main(x, k, np.array(loaded)) == pytest.approx(np.cos(x * np.exp(k) * loaded) * x)


def test_merged_requests_keep_their_values() -> None:
    text = transformed("diff-batch.mlir", "enzyme-diff-batch").partition("  memref.global")[0] + "}"
    program = enzyme_mlir.compile(text)
    assert program["forward"](3.0, 2.0) == pytest.approx((9, 12, 6 * np.sin(2)))
    assert program["chained"](3.0, 2.0) == pytest.approx((72, 18))


def test_wrap_twice_gives_a_second_derivative() -> None:
    pipeline = (
        "enzyme-wrap{infn=f argTys=enzyme_dup,enzyme_const retTys=enzyme_dupnoneed},"
        "canonicalize,remove-unnecessary-enzyme-ops,enzyme-simplify-math,"
        "enzyme-wrap{infn=f argTys=enzyme_active,enzyme_const,enzyme_const retTys=enzyme_active"
        " mode=ReverseModeCombined width=2}"
    )
    f = enzyme_mlir.compile(transformed("wrap.mlir", pipeline))["f"]
    assert f(0.5, 1.0, 3.0, np.array([1.0, 10.0])) == pytest.approx(
        -np.sin(0.5) * np.array([3, 30])
    )


def test_a_context_that_cannot_hold_enzyme_ops() -> None:
    source = "func.func @f(%x: f64) -> f64 { %y = math.sin %x : f64 return %y : f64 }"
    wrap = "enzyme-wrap{infn=f argTys=enzyme_dup retTys=enzyme_dup width=2}"

    def run(pipeline: str) -> str:
        module = ir.Module.parse(source, ir.Context())
        manager = PassManager("builtin.module", module.context)
        add_passes(manager, pipeline)
        manager.run(module.operation)
        return str(module)

    assert "tensor<2xf64>" in run(f"{wrap},enzyme-expand")
    with pytest.raises(Error, match=r"context cannot hold 'enzyme\.broadcast'"):
        run(wrap)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: parse(LIT / "wrap.mlir"), "give text or bytecode"),
        (lambda _: parse("", 3), "filename must be a string, not int"),
        (lambda _: parse("", context="mine"), "context must be an MLIR context, not str"),
        (lambda _: parse("?", "\udcff.mlir"), r"\?\.mlir:1:1"),
        (lambda _: to_text("module {}"), "must be a module or an op, not str"),
        (lambda _: add_passes(None, "cse"), "manager must be a PassManager, not NoneType"),
        (lambda manager: add_passes(manager, ["cse"]), "pipeline must be a string, not list"),
        (lambda manager: add_passes(manager, "cse\udcff"), "is not valid text"),
        (lambda _: enzyme_mlir.compile("", target=["cpu"]), "target must be a string, not list"),
        (lambda _: enzyme_mlir.compile("")[["f"]], "there is no public function"),
    ],
)
def test_misuse_is_an_error(misuse, message: str) -> None:
    with pytest.raises(Error, match=message):
        misuse(PassManager("builtin.module", ir.Context()))
