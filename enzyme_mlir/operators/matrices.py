"""Jacobians and Hessians: the choice of mode and width, and the dense form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.dialect.custom_rules import has_rule
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import build, walk
from enzyme_mlir.operators import chunks, ports
from enzyme_mlir.operators.prepared import Operator
from enzyme_mlir.operators.problem import Part, Problem, full_width, width_for
from enzyme_mlir.operators.wrapper import wrapping

_MODES = {None: None, "forward": Mode.FORWARD, "reverse": Mode.REVERSE}


def prepare(
    problem: Problem, order: int, mode: str | None, width: int | None, sparsity: Any
) -> Operator:
    """Prepare the Jacobian of the function, or at order 2 that of its gradient."""
    if not isinstance(mode, str | None) or mode not in _MODES:
        raise problem.error(f"mode must be 'forward' or 'reverse', not {mode!r}")
    problem.check_width(width)
    for part in (x for x in [*problem.inputs, *problem.active] if x.is_complex):
        raise problem.error(f"{part} is complex: see pushforward and pullback")
    inner = Mode.REVERSE if order == 2 else None
    chosen = _MODES[mode] or (Mode.FORWARD if inner else None)
    if sparsity is None:
        return _dense(problem, inner, chosen, width)
    try:
        from enzyme_mlir.operators.sparse import SparseMatrix
    except ImportError as error:
        raise problem.error(f"sparsity needs the extra enzyme-mlir[sparse]: {error}") from None
    return SparseMatrix(problem, inner, chosen, width, sparsity)


def _size(parts: Sequence[Part]) -> int | None:
    sizes = [part.size for part in parts if part.size is not None]
    return sum(sizes) if len(sizes) == len(parts) else None


def _modes(problem: Problem) -> list[Mode]:
    """Return the mode that the types settle on, or both if the shapes of a call must."""
    columns, rows = _size(problem.inputs), _size(problem.active)
    if columns is not None and rows is not None:
        return [Mode.FORWARD if columns <= rows else Mode.REVERSE]
    one_pass = 2 * full_width(*problem.inputs, *problem.active)
    sizes = {Mode.FORWARD: columns, Mode.REVERSE: rows}
    return [mode for mode, n in sizes.items() if n is not None and n <= one_pass] or list(Mode)


def _has_symmetric_hessian(problem: Problem) -> bool:
    """Whether the gradient is the true one, in one precision. A rule or a mark may change that."""
    functions = walk.ops(problem.module.body)
    names = {x for f in functions for op in walk.nested(f) for x in (op.name, *walk.attributes(op))}
    is_marked = any(x.startswith(("enzyme", *behaviour.DESCRIBED)) for x in names)
    is_ruled = any(map(has_rule, functions))
    return not (is_marked or is_ruled) and len({x.element for x in problem.inputs}) == 1


def _dense(problem: Problem, inner: Mode | None, mode: Mode | None, width: int | None) -> Operator:
    blocks = ports.blocks(problem, ports.by_input if inner else ports.by_output)
    is_symmetric = inner is not None and _has_symmetric_hessian(problem)
    with wrapping(problem, inner, blocks) as wrapper:
        inputs, outputs = wrapper.subject.ends(Mode.FORWARD)
        widths = {
            each: width or width_for(_size(wrapper.subject.ends(each)[0]), *inputs, *outputs)
            for each in ([mode] if mode else _modes(problem))
        }

        def run(mode: Mode) -> list[Any]:
            chunks.dense_matrix(wrapper.sweep(mode), widths[mode], wrapper.products, is_symmetric)
            return []

        if len(widths) == 1:
            run(*widths)
        else:
            columns, rows = (chunks.offsets(wrapper.scope, x)[-1] for x in (inputs, outputs))
            is_tall = build.cmpi("ule", build.index(columns), build.index(rows))
            build.if_else(is_tall, partial(run, Mode.FORWARD), partial(run, Mode.REVERSE))
    details = " or ".join(f"{each.name.lower()} at width {n}" for each, n in widths.items())
    return Operator(problem, wrapper.interface, details)
