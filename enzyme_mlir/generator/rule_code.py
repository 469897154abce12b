"""Python and a reference page from the derivative rules in TableGen."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from textwrap import indent
from typing import Any, NamedTuple

from enzyme_mlir.generator.records import Dag, Record, Records
from enzyme_mlir.generator.text import LINE_LENGTH, docstring, table

_HEADER = '''"""The derivative of each elementwise op, with respect to each of its operands."""

from __future__ import annotations

from mlir.ir import Value

{algebra}from enzyme_mlir.autodiff.rules import generated_formulas as formulas
{imports}
from enzyme_mlir.autodiff.rules.widening import widened
'''
_ALGEBRA = "from enzyme_mlir.autodiff.algebra import Algebra"
_STOCK_HEADER = _HEADER.format(
    algebra=f"{_ALGEBRA}\n",
    imports="from enzyme_mlir.autodiff.rules.elementwise import Partials, register",
)

_FORMULAS_HEADER = f'''"""The functions of primal values that the rules of all dialects share."""

from __future__ import annotations

from mlir.ir import Value

{_ALGEBRA}'''

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def _bracketed(opening: str, items: list[str], closing: str, depth: int = 0) -> str:
    """Put `items` on one line if they fit so many levels deep, and otherwise each on its own."""
    line = f"{opening}{', '.join(items)}{closing}"
    if "\n" not in line and len(line) + 4 * depth < LINE_LENGTH:
        return line
    return "\n".join([opening, *(indent(f"{item},", "    ") for item in items), closing])


class Term(NamedTuple):
    """An expression as Python and as mathematics."""

    code: str
    formula: str
    linear: bool = False


class _Function:
    """Turns one expression into the body of a function, naming the steps that nest deeply."""

    def __init__(self, rule: Record) -> None:
        self.rule = rule
        self.operands = [name for _, name in rule["operands"].arguments]
        if None in self.operands or len(set(self.operands)) != len(self.operands):
            raise rule.error("must give each operand a name of its own, as in (Operands $x, $y)")
        self.steps: dict[str, str] = {}

    def parameter(self, name: str) -> str:
        is_safe = re.fullmatch("[xyzn]|low|high", name) or self.rule.is_a("Formula")
        return name if is_safe else f"x{self.operands.index(name)}"

    def signature(self, name: str, before: Sequence[str] = (), after: Sequence[str] = ()) -> str:
        names = [*before, *map(self.parameter, self.operands), *after]
        parameters = ["e: Algebra", *(f"{parameter}: Value" for parameter in names)]
        return _bracketed(f"def {name}(", parameters, ") -> Value:")

    def body(self, result: Term) -> str:
        lines = [f"{step} = {code}" for code, step in self.steps.items()]
        return indent("\n".join([*lines, f"return {result.code}"]), "    ")

    def source(self, name: str, result: Term) -> str:
        decorator = "@widened\n" * (self.rule.is_a("Widened") and result.code != "d")
        return f"{decorator}{self.signature(name, ['d'], ['r'])}\n{self.body(result)}"

    def term(self, value: Any, name: str | None = None) -> Term:
        if isinstance(value, Dag):
            return self.call(value)
        if value is None and name is not None and name in self.operands:
            return Term(self.parameter(name), name)
        if isinstance(value, Record) and value.name in ("Seed", "Result"):
            return Term("d", "d", True) if value.name == "Seed" else Term("r", "r")
        if isinstance(value, int):
            return Term(str(value), str(value))
        is_number = isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", value)
        if is_number and math.isfinite(float(value)):
            return Term(repr(float(value)), f"{float(value):.6g}")
        shown = f"${name}" if value is None else getattr(value, "name", repr(value))
        raise self.rule.error(f"uses {shown}, which is not an operand, a number, Seed or Result")

    def call(self, dag: Dag) -> Term:
        helper = dag.operator
        arguments = [self.term(*argument) for argument in dag.arguments]
        if helper.name == "Just" and len(arguments) == 1:
            return arguments[0]
        if helper.is_a("Formula") and not any(argument.linear for argument in arguments):
            codes = ["e", *(self.named(argument.code) for argument in arguments)]
            module, name = "" if self.rule.is_a("Formula") else "formulas.", _snake_case(helper)
            shown = ", ".join(_bare(argument.formula) for argument in arguments)
            return Term(f"{module}{name}({', '.join(codes)})", f"{name}({shown})")
        if not helper.is_a("Helper") or not helper["method"].isidentifier():
            raise self.rule.error(f"calls '{helper.name}', which is not a Helper or an Op")
        linear = [i for i, argument in enumerate(arguments) if argument.linear]
        if linear:
            self.check_linear(helper, arguments, linear)
        method = helper["linearMethod" if linear else "method"]
        if not method.isidentifier():
            raise self.rule.error(f"calls '{helper.name}', whose method is not a name")
        if method == "times" and linear == [1]:
            arguments.reverse()
        codes = [self.named(argument.code) for argument in arguments]
        if helper.is_a("Op"):
            codes.insert(0, json.dumps(helper["opName"], ensure_ascii=False))
        return Term(f"e.{method}({', '.join(codes)})", _formula(helper, arguments), bool(linear))

    def check_linear(self, helper: Record, arguments: list[Term], linear: list[int]) -> None:
        allowed = helper["linearIn"]
        others = [x for i, x in enumerate(arguments) if i in allowed and i not in linear]
        fits = all(x.code == "0" for x in others) if helper["additive"] else len(linear) == 1
        if not fits or not set(linear) <= set(allowed):
            raise self.rule.error("has an expression that is not linear in Seed")

    def named(self, code: str) -> str:
        if "(" not in code:
            return code
        return self.steps.setdefault(code, f"t{len(self.steps)}")


def _snake_case(record: Record) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", record.name).lower()


def _formula(helper: Record, arguments: list[Term]) -> str:
    method, parts = helper["method"], [argument.formula for argument in arguments]
    if method in _INFIX:
        return "(" + f" {_INFIX[method]} ".join(parts) + ")"
    if method == "neg":
        return f"-{parts[0]}"
    name = helper["opName"].partition(".")[2] if helper.is_a("Op") else method
    return f"{name}({', '.join(map(_bare, parts))})"


def _bare(formula: str) -> str:
    return formula[1:-1] if formula.startswith("(") else formula


def _expressions(rule: Record, field: str) -> list[tuple[_Function, Term] | None]:
    """Return each operand's expression, or None where it is Zero."""
    if len(rule[field]) != len(rule["operands"].arguments):
        raise rule.error(f"needs one expression in '{field}' for each operand")
    found: list[tuple[_Function, Term] | None] = []
    for dag in rule[field]:
        if dag.operator.name == "Zero":
            found.append(None)
            continue
        function = _Function(rule)
        term = function.term(dag)
        if not term.linear:
            raise rule.error("has an expression that does not use Seed; write (Zero) for none")
        found.append((function, term))
    return found


def formulas(records: Records) -> str:
    chunks = [_FORMULAS_HEADER]
    for record in records.of("Formula"):
        real, complex_ = _Function(record), _Function(record)
        usual = real.body(real.term(record["body"]))
        other = complex_.body(complex_.term(record["complexBody"]))
        summary = docstring(f"Return {record['summary']}.")
        lines = [real.signature(_snake_case(record)), f"    {summary}"]
        if other != usual:
            lines += [f"    if e.is_complex({real.operands[0]}):", indent(other, "    ")]
        chunks.append("\n".join([*lines, usual]))
    return "\n\n\n".join(chunks) + "\n"


def stablehlo_python(records: Records) -> str:
    """StableHLO's formulas are built from its own ops, by an algebra of its own."""
    imports = "from enzyme_mlir.autodiff.rules.stablehlo.hlo_algebra import Algebra\n"
    imports += "from enzyme_mlir.autodiff.rules.stablehlo.hlo_elementwise import Partials, register"
    return python(records, _HEADER.format(algebra="", imports=imports))


def python(records: Records, header: str = _STOCK_HEADER) -> str:
    chunks = [header.rstrip()]
    for rule in records.of("Elementwise"):
        stem = re.sub(r"\W", "_", rule["opName"], flags=re.ASCII)
        arguments = []
        for field in ("partials", "adjoints") if rule.is_a("Transposed") else ("partials",):
            names = []
            for position, expression in enumerate(_expressions(rule, field)):
                names.append(f"_{stem}_{field[:-1]}_{position}" if expression else "None")
                if expression:
                    chunks.append(expression[0].source(names[-1], expression[1]))
            arguments.append(_bracketed("[", names, "]", depth=2))
        if rule.is_a("Holomorphic"):
            arguments.append("holomorphic=True")
        name = json.dumps(rule["opName"], ensure_ascii=False)
        partials = _bracketed("Partials(", arguments, ")", depth=1)
        chunks.append(_bracketed("register(", [name, partials], ")"))
    return "\n\n\n".join(chunks) + "\n"


def inactive(records: Records) -> str:
    names = sorted(record["opName"] for record in records.of("Inactive"))
    lines = "".join(f"    {json.dumps(name, ensure_ascii=False)},\n" for name in names)
    return f'"""The ops through which no derivative flows."""\n\nINACTIVE_OPS = {{\n{lines}}}\n'


def reference(records: Records) -> str:
    lines = [
        "# Elementwise derivative rules",
        "",
        "Each formula is the change in the result `r` when one operand changes by `d`.",
        "",
        "| Op | Operand | Change in the result |",
        "|---|---|---|",
    ]
    for rule in sorted(records.of("Elementwise"), key=lambda rule: rule["opName"]):
        operands = [name for _, name in rule["operands"].arguments]
        for operand, expression in zip(operands, _expressions(rule, "partials"), strict=True):
            formula = _bare(expression[1].formula) if expression else "0"
            lines.append(
                f"| `{rule['opName']}({', '.join(operands)})` | `{operand}` | `{formula}` |"
            )
    text = "\n".join(lines)
    used = [x for x in records.of("Formula") if re.search(rf"\b{_snake_case(x)}\(", text)]
    rows = [
        [f"`{_snake_case(x)}({', '.join(_Function(x).operands)})`", f"`{x['summary']}`"]
        for x in used
    ]
    source = "[`Formulas.td`](../../tblgen/Formulas.td) computes these over the whole range."
    lines += ["", "## Named formulas", "", source, "", table(["Name", "Is"], sorted(rows))]
    names = sorted(f"`{record['opName']}`" for record in records.of("Inactive"))
    return "\n".join([*lines, "", "## Ops with a zero derivative", "", ", ".join(names)]) + "\n"
