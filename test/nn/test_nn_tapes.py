"""What the kernels keep for the reverse pass, and what they leave undone for a constant."""

import re

import numpy as np
import pytest
from mlir.passmanager import PassManager
from nn_support import request, run

import enzyme_mlir
from enzyme_mlir import nn

X, W = (2, 3, 200), (2, 3, 41)
X_BYTES = 8 * np.prod(X)
SLACK = 400
"""Room for a tape's header, and less than any buffer here."""

CONV = nn.conv("k", X, W, dtype="f64")
LP_POOL = nn.lp_pool("k", X, 5, 3, stride=1, dtype="f64")
GATHER = nn.gather("k", (7, 3), (100,), dtype="f64")


def scatter(op):
    return nn.scatter("k", (7, 3), (100,), op, dtype="f64")


def arguments(kernel):
    rng = np.random.default_rng(0)

    def argument(type_):
        shape = [int(x) for x in re.findall(r"(\d+)x", type_)]
        if type_.endswith("f64>"):
            return rng.uniform(0.5, 1.5, shape)
        return rng.integers(7, size=shape) if shape else 1

    return [argument(type_) for type_ in kernel.types]


def caller(kernel, readonly=(), after=""):
    """Return the kernel, and a function @f that calls it and then runs `after`."""
    names = [f"%a{i}" for i in range(len(kernel.types))]
    marks = [" {enzyme.readonly}" * (i in readonly) for i in range(len(names))]
    parameters = ", ".join(map("{}: {}{}".format, names, kernel.types, marks))
    return f"{kernel} func.func @f({parameters}) {{\n{kernel.call(*names)}\n{after}\nreturn }}"


def without_aliases(source):
    """`compile` assumes this in the code that it runs, but not in the text that it shows."""
    return re.sub(r"(%a\d: memref<\w+>)", r"\1 {llvm.noalias}", source)


def half(source, mode, activities):
    module = enzyme_mlir.parse(source)
    manager = PassManager(context=module.context)
    options = f"infn=f mode=ReverseMode{mode} argTys={activities}"
    enzyme_mlir.add_passes(manager, f"enzyme-wrap{{{options}}}")
    manager.run(module.operation)
    return enzyme_mlir.compile(module)


@pytest.mark.parametrize(
    ("kernel", "const", "readonly", "size"),
    [
        (CONV, (1,), (), X_BYTES),
        (CONV, (), (1, 2), 0),
        (nn.mean_pool("k", X, 5, padding=2, count_padding=False, dtype="f64"), (), (), 0),
        (nn.max_pool("k", X, 5, dtype="f64"), (), (), X_BYTES // 5),
        (LP_POOL, (), (1,), 0),
        (GATHER, (), (2,), 0),
        (scatter("subtract"), (), (), 800),
        (scatter("add"), (1,), (), 0),
        (nn.dropout("k", X, 0.5, dtype="f64"), (), (), X_BYTES // 8),
    ],
)
def test_a_split_tape_holds_only_what_is_needed(kernel, const, readonly, size):
    primals = arguments(kernel)
    active = [i for i, x in enumerate(kernel.types) if x.endswith("f64>") and i not in const]
    activities = ",".join(
        f"enzyme_{'dup' if i in active else 'const'}" for i in range(len(primals))
    )
    source, whole = caller(kernel, readonly), request(kernel, "autodiff", "whole", const=const)
    halves = half(source + whole, "Primal", activities), half(source, "Gradient", activities)
    shadows = [x * 2 if i in active else None for i, x in enumerate(primals)]
    _, expected = run(halves[0]["whole"], primals, shadows)

    tape = halves[0]["f"](*primals)
    assert size <= len(tape) < size + SLACK
    given = []
    for i, (primal, shadow) in enumerate(zip(primals, shadows, strict=True)):
        if i in readonly:
            given.append(primal)
        elif isinstance(primal, np.ndarray):
            primal.fill(0)
        given += [shadow] * (i in active)
    halves[1]["f"](tape, *given)
    for i in active:
        np.testing.assert_allclose(shadows[i], expected[i], rtol=1e-12)


def test_an_input_is_copied_only_if_it_is_overwritten_and_needed():
    def copies(overwritten, const):
        zero = "%zero = arith.constant 0.0 : f64\n"
        fill = "linalg.fill ins(%zero : f64) outs(%a{} : {})\n"
        after = zero + "".join(fill.format(i, CONV.types[i]) for i in overwritten)
        source = caller(CONV, after=after) + request(CONV, "autodiff", "g", const=const, callee="f")
        program = enzyme_mlir.compile(without_aliases(source))
        (body,) = re.findall(r"private @diffef\(.*?\n  }", program.text("mlir"), re.DOTALL)
        allocated = re.findall(r"memref.alloc\(\) : (\S+)", body)
        return [i for i in (1, 2) if CONV.types[i] in allocated]

    assert copies(overwritten=(), const=()) == []
    assert copies(overwritten=(1,), const=()) == [1]
    assert copies(overwritten=(1, 2), const=(2,)) == [2]


@pytest.mark.parametrize(("const", "called"), [((1,), "w"), ((2,), "x"), ((1, 2), "")])
def test_a_const_input_gets_no_adjoint(const, called):
    program = enzyme_mlir.compile(
        without_aliases(CONV.text + request(CONV, "autodiff", "g", const=const))
    )
    (body,) = re.findall(r"private @diffek\(.*?\n  }", program.text("mlir"), re.DOTALL)
    assert "".join(re.findall(r"call @k.add_to_([xw])", body)) == called
    assert "memref.alloc" not in body
    primals = arguments(CONV)
    shadows = [None if i in const else x for i, x in enumerate(primals)]
    assert not run(program["g"], primals, shadows)[1][0].any()
