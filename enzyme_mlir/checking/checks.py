"""Runs a function, its derivatives and its batch, and compares what they give."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from enzyme_mlir.checking.point import Arrays, Point, is_inexact, magnitude, precise
from enzyme_mlir.checking.subjects import Subject
from enzyme_mlir.checking.tolerance import CheckFailed, Tolerance, disagreement, distance, size
from enzyme_mlir.dialect.requests import Mode, Role
from enzyme_mlir.program import Program
from enzyme_mlir.runtime.arguments import Array

_SPREADS = (0.1, 1e-3, 0.0)
"""How far the elements of a batch lie from the point: the first at which the function is finite."""


class Place(NamedTuple):
    """Where a call leaves something: a result, or an argument's buffer, shadow or gradient."""

    noun: str
    position: int

    def __str__(self) -> str:
        return f"{self.noun} {self.position}"


Outputs = dict[Place, Array]


class Perturbation(NamedTuple):
    """What a derivative is given beside the point: directions, or seeds."""

    shadows: Arrays
    """By argument."""
    seeds: Arrays
    """By result."""


@dataclass(frozen=True)
class Checker:
    program: Program
    tolerance: Tolerance
    width: int
    random: np.random.Generator

    def check(self, subject: Subject, point: Point) -> None:
        checks = _Checks(self, subject, point)
        checks.run()
        for mode, higher in subject.higher.items():
            operands = checks.operands(mode, 1, checks.perturbation(mode))
            signature = self.program[higher.symbol]._signature
            self.check(higher, Point(signature, dict(enumerate(operands)), higher.varied))

    def call(self, symbol: str, operands: Sequence[Array]) -> list[Array]:
        function = self.program[symbol]
        returned, slots = function(*operands), function._signature.results
        returned = [returned] if len(slots) == 1 else returned or []
        return [np.asarray(x, slot.element) for x, slot in zip(returned, slots, strict=True)]

    def draw(self, like: Array, scale: float = 1.0) -> Array:
        """Return uneven numbers of either sign, none of them near zero."""

        def real() -> Array:
            signs = self.random.choice([-scale, scale], like.shape)
            return np.asarray(signs * self.random.uniform(0.3, 1.0, like.shape))

        return np.asarray(real() + 1j * real() if like.dtype.kind == "c" else real(), like.dtype)


class _Checks:
    """The checks of one function at one point."""

    def __init__(self, checker: Checker, subject: Subject, point: Point) -> None:
        self.checker, self.tolerance = checker, checker.tolerance
        self.subject, self.point = subject, point
        self.primal = self.evaluate({})

    def run(self) -> None:
        for place, value in self.primal.items():
            if is_inexact(value) and np.isnan(precise(value)).any():
                raise self.failure("primal", f"{place} holds NaN")
        self.compare("repeatability", self.evaluate({}), self.primal, "{}", "the first call gives")
        seeds = self.perturbation(Mode.REVERSE)
        gradients = self.derivative(Mode.REVERSE, 1, seeds)
        for group in self.point.groups:
            if group[0] in self.point.varied:
                direction = self.direction(group)
                tangents = self.derivative(Mode.FORWARD, 1, Perturbation(direction, {}))
                self.check_forward(group[0], direction, tangents)
                self.check_reverse(group, direction, tangents, seeds, gradients)
        for mode, width in self.subject.derivatives:
            if width > 1:
                self.check_width(mode, width)
        if self.subject.batch is not None:
            self.check_batch(self.subject.batch)

    def check_forward(self, argument: int, direction: Arrays, tangents: Outputs) -> None:
        """Each element must agree with the central difference at one of the steps."""
        closest: Outputs = {}
        for step in self.tolerance.steps:
            ahead, behind = (self.evaluate(self.moved(direction, h)) for h in (step, -step))
            problem = None
            for place, tangent in tangents.items():
                if ahead[place].shape != behind[place].shape:
                    problem = f"argument {argument} changes the shape of {place}"
                    raise self.failure("primal", problem)
                estimate = (precise(ahead[place]) - precise(behind[place])) / (2 * step)
                if place in closest and tangent.shape == estimate.shape:
                    is_closer = distance(tangent, estimate) < distance(tangent, closest[place])
                    estimate = np.where(is_closer, estimate, closest[place])
                closest[place] = estimate
                allowed = self.tolerance.truncation * magnitude(tangent)
                allowed += self.tolerance.noise * size(self.primal[place])
                if found := disagreement(tangent, estimate, allowed, "finite differences give"):
                    problem = f"along argument {argument}, the tangent of {place}{found}"
            if problem is None:
                return
        raise self.failure("forward against finite differences", str(problem))

    def check_reverse(
        self,
        group: list[int],
        direction: Arrays,
        tangents: Outputs,
        seeds: Perturbation,
        gradients: Outputs,
    ) -> None:
        """The dot-product identity: gradient . direction = seed . tangent."""
        counted = self.point.counted
        backward = [_dot(gradients[Place("argument", i)], direction[i], counted(i)) for i in group]
        forward = [_dot(x, tangents[Place("result", i)], True) for i, x in seeds.seeds.items()]
        for i, seed in seeds.shadows.items():
            forward.append(_dot(seed, tangents[Place("argument", i)], counted(i)))
        got, wanted = (np.concatenate([[0.0], *terms]) for terms in (backward, forward))
        allowed = self.tolerance.rounding * size(*(np.hypot.reduce(x) for x in (got, wanted)))
        if found := disagreement(got.sum(), wanted.sum(), allowed, "seed . tangent is"):
            problem = f"for argument {group[0]}, gradient . direction{found}"
            raise self.failure("reverse against forward", problem)

    def check_width(self, mode: Mode, width: int) -> None:
        lanes = [self.perturbation(mode) for _ in range(width)]
        shadows = self.point.stack([lane.shadows for lane in lanes])
        seeds = {i: np.stack([lane.seeds[i] for lane in lanes]) for i in lanes[0].seeds}
        wide = self.derivative(mode, width, Perturbation(shadows, seeds))
        singles = _stacked([self.derivative(mode, 1, lane) for lane in lanes])
        what = "the tangent of {}" if mode is Mode.FORWARD else "the gradient of {}"
        check = f"{_name(mode, width)} against single runs"
        self.compare(check, wide, singles, what, "a single run gives")

    def check_batch(self, symbol: str) -> None:
        point = self.point
        for spread in _SPREADS:
            directions = [self.direction(point.varied) for _ in range(self.checker.width)]
            elements = [point.values | self.moved(each, spread) for each in directions]
            looped = [self.evaluate(element) for element in elements]
            if all(map(self.is_regular, looped)):
                break
        batched = [{i: element[i] for i in self.subject.batched} for element in elements]
        got = self.outputs(symbol, point.values | point.stack(batched))
        self.compare("batch against a loop", got, _stacked(looped), "{}", "the loop gives")

    def is_regular(self, outputs: Outputs) -> bool:
        return all(
            value.shape == self.primal[place].shape and np.isfinite(precise(value)).all()
            for place, value in outputs.items()
        )

    def direction(self, positions: Collection[int]) -> Arrays:
        """Return a direction that moves only these arguments, each in proportion to its size."""
        values, draw = self.point.values, self.checker.draw
        moving = {i: draw(values[i], magnitude(values[i]) or 1.0) for i in positions}
        return self.point.place(dict.fromkeys(self.point.varied, 0) | moving)

    def moved(self, direction: Arrays, step: float) -> Arrays:
        values = self.point.values
        return {i: precise(values[i]) + step * precise(x) for i, x in direction.items()}

    def perturbation(self, mode: Mode) -> Perturbation:
        """Return a direction, or seeds under which a large output does not hide a small one."""
        if mode is Mode.FORWARD:
            return Perturbation(self.direction(self.point.varied), {})

        def seed(noun: str, position: int) -> Array:
            value = self.primal[Place(noun, position)]
            return self.checker.draw(value, 1 / size(value))

        shadows, seeds = {}, {}
        for role, position, _ in self.subject.derivatives[mode, 1].slots.operands:
            if role is Role.SHADOW:
                shadows[position] = seed("argument", position)
            elif role is Role.SEED:
                seeds[position] = seed("result", position)
        return Perturbation(self.point.place(shadows), seeds)

    def evaluate(self, changes: Arrays) -> Outputs:
        return self.outputs(self.subject.symbol, self.point.place(self.point.values | changes))

    def outputs(self, symbol: str, arguments: Arrays) -> Outputs:
        results = self.checker.call(symbol, list(arguments.values()))
        outputs = {Place("result", i): result for i, result in enumerate(results)}
        return outputs | {Place("argument", i): arguments[i] for i in self.point.buffers}

    def operands(self, mode: Mode, width: int, given: Perturbation) -> list[Array]:
        """Return a derivative's operands, in arrays that it may change."""
        by_role = {
            Role.PRIMAL: self.point.place(self.point.values),
            Role.SHADOW: self.point.place(given.shadows, width if width > 1 else None),
            Role.SEED: given.seeds,
        }
        slots = self.subject.derivatives[mode, width].slots.operands
        return [by_role[slot.role][slot.position] for slot in slots]

    def derivative(self, mode: Mode, width: int, given: Perturbation) -> Outputs:
        """Run a derivative, check the primal inside it, and return its tangents or gradients."""
        call, operands = self.subject.derivatives[mode, width], self.operands(mode, width, given)
        results = self.checker.call(call.symbol, operands)
        primal: Outputs = {}
        derived: Outputs = {}
        for (role, position, _), value in zip(call.slots.results, results, strict=True):
            place = Place("argument" if role is Role.GRADIENT else "result", position)
            (primal if role is Role.PRIMAL else derived)[place] = value
        for (role, position, _), value in zip(call.slots.operands, operands, strict=True):
            if role is not Role.SEED and position in self.point.buffers:
                (primal if role is Role.PRIMAL else derived)[Place("argument", position)] = value
        check = f"the primal inside {_name(mode, width)}"
        self.compare(check, primal, self.primal, "{}", "the function gives")
        return derived

    def compare(self, check: str, got: Outputs, wanted: Outputs, what: str, other: str) -> None:
        for place, value in wanted.items():
            allowed = self.tolerance.rounding * size(value)
            if found := disagreement(got[place], value, allowed, other):
                raise self.failure(check, f"{what.format(place)}{found}")

    def failure(self, check: str, problem: str) -> CheckFailed:
        position = self.checker.program[self.subject.symbol]._signature.position
        return CheckFailed(f"{self.subject.title} fails the check of {check}: {problem}", position)


def _name(mode: Mode, width: int) -> str:
    return mode.name.lower() + (f" at width {width}" if width > 1 else "")


def _dot(a: Array, b: Array, counted: Array | bool) -> Array:
    """Return the terms of the real inner product."""
    return np.where(counted, (np.conj(precise(a)) * precise(b)).real, 0).ravel()


def _stacked(runs: Sequence[Mapping[Place, Array]]) -> Outputs:
    return {place: np.stack([run[place] for run in runs]) for place in runs[0]}
