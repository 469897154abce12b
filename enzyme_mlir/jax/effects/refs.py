"""The Refs from outside a function, or a rule. Code takes their contents and returns the new ones.

def f(x):                          y, contents = code(x, ref[...])
    ref[...] += x         ==>      ref[...] = contents
    return x * x

What a backward rule closes over is not known until it is traced, and it runs after the function has
returned. So it reads and writes through opaque calls, to which its code carries the contents.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.interpreters.ad import JVPTracer

from enzyme_mlir.jax import internals
from enzyme_mlir.jax.code import Code
from enzyme_mlir.jax.effects import counterparts
from enzyme_mlir.jax.effects.carrying import with_state
from enzyme_mlir.jax.equations import rules
from enzyme_mlir.jax.equations.opaque import Opaque, Variant
from enzyme_mlir.jax.jaxprs.keys import Key
from enzyme_mlir.jax.jaxprs.primitives import is_transparent, name_in_jax
from enzyme_mlir.jax.jaxprs.tracing import Traced, by_value, ref_positions, replaced, traced

Homes = dict[int, Any]
"""For each operand that is a Ref, the one outside that it stands for, or None."""

_DUAL = JVPTracer, internals.LinearizeTracer
_held: ContextVar[dict[int, bool]] = ContextVar("Refs whose contents code holds")
"""By their `id`, each with whether the code writes it."""


class Held:
    """The Refs among the operands of a jaxpr, whose code holds their contents while it runs."""

    def __init__(self, function: Any, operands: Sequence[Any], caller: Any) -> None:
        self._operands = operands
        self._is_varied = any(isinstance(x, _DUAL) and x._trace is caller for x in operands)
        self._refs = {i: operands[i] for i in ref_positions(function.in_avals)}
        self._foreign = {i: x for i, x in self._refs.items() if _trace_of(x) is not caller}
        """Those that the transformation which calls the function does not see."""
        self._written = _written(function)
        # A derivative rule may write what its function does not.
        given = {id(x) for _, homes in self._reached(function) for x in homes.values()}
        ruled = (i for i, x in self._foreign.items() if self._is_varied and id(x) in given)
        self._returned = sorted(self._written.union(ruled))
        self.pure = by_value(Traced(function), self._returned).closed

    def call(self, code: Code) -> list[Any]:
        """Run the code of `pure`, and return the results of the function."""
        if not self._refs:
            return code(*self._operands)
        count, homes = len(code.outputs) - len(self._returned), self._homes()
        calls = [_Housed(x, at) if (at := homes.get(id(x.equation))) else x for x in code.calls]
        code = replace(code, calls=calls)
        if self._is_varied:
            fixed = (i for i, x in enumerate(self._returned, count) if x in self._foreign)
            code = replace(code, auxiliary=(*code.auxiliary, *fixed))
        contents = [x[...] for x in self._refs.values()]
        token = _held.set({id(x): i in self._written for i, x in self._refs.items()})
        try:
            found = code(*replaced(self._operands, list(self._refs), contents))
        finally:
            _held.reset(token)
        for position, value in zip(self._returned, found[count:], strict=True):
            self._refs[position][...] = value
        return found[:count]

    def _reached(self, closed: Any) -> Iterable[tuple[JaxprEqn, Homes]]:
        outside = {closed.jaxpr.invars[i]: x for i, x in self._foreign.items()}
        return _reached(closed.jaxpr, outside) if outside else ()

    def _homes(self) -> dict[int, Homes]:
        """Return, by `id`, the opaque equations that always get the same Refs from outside."""
        found: dict[int, Homes] = {}
        for equation, homes in self._reached(self.pure):
            earlier = found.setdefault(id(equation), homes)
            if any(x is None or x is not earlier.get(i) for i, x in homes.items()):
                found[id(equation)] = {}
        return found


def _trace_of(value: Any) -> Any:
    return getattr(value, "_trace", None)


def _written(closed: Any) -> set[int]:
    """Some versions of JAX give the position of an input, and others the variable."""
    writes = (x for x in closed.effects if isinstance(x, internals.WRITE_EFFECTS))
    inputs = closed.jaxpr.invars
    return {inputs.index(x.input) if hasattr(x, "input") else x.input_index for x in writes}


def _reached(jaxpr: Jaxpr, homes: dict[Var, Any]) -> Iterator[tuple[JaxprEqn, Homes]]:
    """Yield the opaque equations that take Refs, given those that the inputs stand for."""
    for equation in jaxpr.eqns:
        operands = equation.invars
        refs = ref_positions([x.aval for x in operands])
        if name_in_jax(equation.primitive) == "new_ref" and operands[0] in jaxpr.invars:
            homes[equation.outvars[0]] = homes.pop(operands[0], None)
        elif refs and not is_transparent(equation):
            yield equation, {i: homes.get(operands[i]) for i in refs}
        elif refs:
            for inner in jaxprs_in_params(equation.params):
                # A body takes the last operands, or in a scan slices of them.
                skipped = len(operands) - len(inner.invars)
                pairs = [(inner.invars[i - skipped], operands[i]) for i in refs if i >= skipped]
                is_test = inner is getattr(equation.params.get("cond_jaxpr"), "jaxpr", None)
                same = {x: homes.get(y) for x, y in pairs if x.aval == y.aval and not is_test}
                yield from _reached(inner, same)


class _Housed(Opaque):
    """An equation whose Refs are all from outside, so its backward rule can close over them."""

    def __init__(self, origin: Opaque, homes: Homes) -> None:
        super().__init__(origin.equation)
        self._homes, self._axes = homes, origin._axes

    def ask(self, what: str, rule: Callable[..., Any], *arguments: Hashable) -> Any:
        if rule in (rules.forward, rules.primal, rules.reverse):
            return super().ask(what, self._at_home, rule, *arguments)
        return super().ask(what, rule, *arguments)

    def _at_home(
        self, function: Traced, rule: Callable[..., rules.Answer], *arguments: Hashable
    ) -> rules.Answer:
        """The part of the answer that gives the results still works on the contents it is given."""
        positions, homes = list(self._homes), list(self._homes.values())

        def outside(*given: Any) -> list[Any]:
            results = self.stateful.call(*replaced(given, positions, homes))
            return [*results, *(given[i] for i in positions)]

        def inside(*given: Any) -> list[Any]:
            refs = {id(x): jax.new_ref(given[i]) for i, x in self._homes.items()}
            closed, count = answer.functions[0].closed, len(self.stateful.outputs)
            constants = [refs.get(id(x), x) for x in closed.consts]
            results = jax.core.eval_jaxpr(closed.jaxpr, constants, *given)
            results[count : count + len(refs)] = map(jax.freeze, refs.values())
            return results

        answer = rule(traced(outside, function.inputs), *arguments)
        first = [traced(inside, x.inputs) for x in answer.functions[:1]]
        return answer._replace(functions=[*first, *answer.functions[1:]])


_access_p = Primitive("ref_access")
"""Reads a Ref that a rule closes over, or with an operand writes it."""
_access_p.multiple_results = True


@_access_p.def_effectful_abstract_eval
def _(*value: Any, ref: Key) -> Any:
    return [] if value else [jax.typeof(ref.subject).inner_aval], {internals.debug_effect}


def with_accesses(closed: Any, owner: Opaque, gives_results: bool) -> Any:
    """Return a function from a rule of `owner`, with no Refs among its constants."""
    if not (positions := ref_positions(list(map(jax.typeof, closed.consts)))):
        return closed
    function, constants = internals.separate_consts(closed)
    refs = {i: Key(id(constants[i]), subject=constants[i]) for i in positions}
    written, held = sorted(_written(function)), _held.get({})
    for position, ref in ((i, constants[i]) for i in positions):
        is_shared = gives_results and id(ref) in held and (position in written or held[id(ref)])
        if is_shared or internals.has_ended(ref):
            problem = "its rule closes over a Ref that the function makes or uses"
            raise owner.refusal("differentiate", f"{problem}; make that an argument")

    def call(*given: Any) -> list[Any]:
        contents = [_access_p.bind(ref=ref)[0] for ref in refs.values()]
        pure, count = by_value(Traced(function), written), len(closed.out_avals)
        found = pure.call(*replaced(constants, positions, contents), *given)
        for position, value in zip(written, found[count:], strict=True):
            _access_p.bind(value, ref=refs[position])
        return found[:count]

    return traced(call, closed.in_avals).closed


def _accessed(call: Opaque) -> Key | None:
    is_access = call.equation.primitive is _access_p and call.effects
    return call.equation.params["ref"] if is_access else None


class Stateful(Code):
    """Code that holds rules, and so may access the Refs that they close over."""

    def __call__(self, *operands: Any) -> list[Any]:
        if (key := next(filter(None, map(_accessed, self.calls)), None)) is None:
            return super().__call__(*operands)
        ref, aval = key.subject, jax.typeof(key.subject).inner_aval
        accesses = {i: x for i, x in enumerate(self.calls) if _accessed(x) == key}
        read, write = traced(lambda x: [x, x], [aval]), traced(lambda x, _: [x], [aval, aval])
        calls = {i: Variant(x, write if x.equation.invars else read) for i, x in accesses.items()}
        *results, contents = with_state(self, calls, [aval], counterparts.missing)(
            *operands, ref[...]
        )
        if any(x.equation.invars for x in accesses.values()):
            ref[...] = contents
        return results
