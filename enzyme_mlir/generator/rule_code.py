"""Python and a reference page from the derivative rules in TableGen."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any, NamedTuple

from enzyme_mlir.generator.records import Dag, Record, Records
from enzyme_mlir.generator.text import docstring, literal, table

_HEADER = '''"""The derivative of each elementwise op, with respect to each of its operands.

`e` is an `Algebra`, `d` the derivative of the operand or of the result, and `r` the result.
"""

from mlir.ir import Value

from enzyme_mlir.autodiff.{algebra} import Algebra
from enzyme_mlir.autodiff.rules import generated_formulas as formulas
from enzyme_mlir.autodiff.rules.{rules} import Partials
from enzyme_mlir.autodiff.rules.elementwise import register, widened

# fmt: off'''

_FORMULAS_HEADER = '''"""The functions of primal values that the rules of all dialects share."""

from mlir.ir import Value

from enzyme_mlir.autodiff.algebra import Algebra

# fmt: off'''

_LONGEST_ARGUMENT = 44
_FIELDS = {"partials": "Elementwise", "adjoints": "Transposed", "plain": "Plain"}
"""The lists of expressions, each with the class of the rules that have it."""
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class Term(NamedTuple):
    """An expression as Python, `head(*arguments)` or just `head`, and as mathematics."""

    head: str
    formula: str
    linear: bool = False
    arguments: tuple[Term, ...] = ()


def _shared(root: Term) -> set[Term]:
    """Return the calls that have several users, and so must be built once."""
    uses, pending = Counter[Term](), [root]
    while pending:
        uses[term := pending.pop()] += 1
        pending += term.arguments if uses[term] == 1 else ()
    return {term for term, count in uses.items() if count > 1 and term.arguments}


def _statements(root: Term) -> list[str]:
    """Return the body of a function, in which shared and long steps have names."""
    shared, names, lines = _shared(root), dict[Term, str](), []

    def code(term: Term) -> str:
        if term in names or not term.arguments:
            return names.get(term, term.head)
        call = f"{term.head}({', '.join(map(code, term.arguments))})"
        if term is root or (term not in shared and len(call) <= _LONGEST_ARGUMENT):
            return call
        lines.append(f"{names.setdefault(term, f't{len(names)}')} = {call}")
        return names[term]

    result = code(root)
    return [*lines, f"return {result}"]


def _definition(name: str, parameters: list[str], body: list[str]) -> str:
    values = "".join(f", {parameter}: Value" for parameter in parameters)
    return "\n    ".join([f"def {name}(e: Algebra{values}) -> Value:", *body])


def _atom(code: str) -> Term:
    return Term(code, code)


class _Function:
    """Reads the expressions of one record, as functions of its operands."""

    def __init__(self, rule: Record) -> None:
        self.rule = rule
        self.operands = [name for _, name in rule["operands"].arguments]
        if None in self.operands or len(set(self.operands)) != len(self.operands):
            raise rule.error("must give each operand a name of its own, as in (Operands $x, $y)")

    def parameter(self, name: str) -> str:
        is_safe = re.fullmatch("[xyzn]|low|high", name) or self.rule.is_a("Formula")
        return name if is_safe else f"x{self.operands.index(name)}"

    def partial(self, result: Term, definitions: list[str]) -> str:
        """Return a lambda, or the name of a function that is added to `definitions`."""
        names, body = ["d", *map(self.parameter, self.operands), "r"], _statements(result)
        code = f"lambda e, {', '.join(names)}: {body[0].removeprefix('return ')}"
        if len(body) > 1:
            stem = re.sub(r"\W", "_", self.rule["opName"], flags=re.ASCII)
            code = f"_{stem}_{len(definitions)}"
            definitions.append(_definition(code, names, body))
        return f"widened({code})" if self.rule.is_a("Widened") and result.arguments else code

    def term(self, value: Any, name: str | None = None) -> Term:
        if isinstance(value, Dag):
            return self.call(value)
        if value is None and name is not None and name in self.operands:
            return Term(self.parameter(name), name)
        if isinstance(value, Record) and value.name in ("Seed", "Result"):
            return Term("d", "d", True) if value.name == "Seed" else _atom("r")
        if isinstance(value, int):
            return _atom(str(value))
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
            module, name = "" if self.rule.is_a("Formula") else "formulas.", _snake_case(helper)
            shown = ", ".join(_bare(argument.formula) for argument in arguments)
            return Term(module + name, f"{name}({shown})", False, (_atom("e"), *arguments))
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
        op = [_atom(literal(helper["opName"]))] if helper.is_a("Op") else []
        return Term(f"e.{method}", _formula(helper, arguments), bool(linear), (*op, *arguments))

    def check_linear(self, helper: Record, arguments: list[Term], linear: list[int]) -> None:
        allowed = helper["linearIn"]
        others = [x for i, x in enumerate(arguments) if i in allowed and i not in linear]
        fits = all(x.head == "0" for x in others) if helper["additive"] else len(linear) == 1
        if not fits or not set(linear) <= set(allowed):
            raise self.rule.error("has an expression that is not linear in Seed")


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


def _expressions(rule: Record, field: str) -> list[Term | None]:
    """Return each operand's expression, or None where it is Zero."""
    if len(rule[field]) != len(rule["operands"].arguments):
        raise rule.error(f"needs one expression in '{field}' for each operand")
    terms = [None if x.operator.name == "Zero" else _Function(rule).term(x) for x in rule[field]]
    if any(term and not term.linear for term in terms):
        raise rule.error("has an expression that does not use Seed; write (Zero) for none")
    return terms


def formulas(records: Records) -> str:
    chunks = [_FORMULAS_HEADER]
    for record in records.of("Formula"):
        function = _Function(record)
        real, other = (_statements(function.term(record[x])) for x in ("body", "complexBody"))
        lines = [docstring(f"Return {record['summary']}.")]
        if other != real:
            lines += [f"if e.is_complex({function.operands[0]}):", *(f"    {x}" for x in other)]
        chunks.append(_definition(_snake_case(record), function.operands, lines + real))
    return "\n\n\n".join(chunks) + "\n"


def stablehlo_python(records: Records) -> str:
    """StableHLO's formulas are built from its own ops, by an algebra of its own."""
    return python(records, "rules.stablehlo.hlo_elementwise", "stablehlo.hlo_elementwise")


def python(records: Records, algebra: str = "algebra", rules: str = "elementwise") -> str:
    """`algebra` and `rules` name the modules that build the formulas and make rules of them."""
    chunks = [_HEADER.format(algebra=algebra, rules=rules)]
    for rule in records.of("Elementwise"):
        function, arguments, definitions = _Function(rule), [], list[str]()
        for field in (name for name, kind in _FIELDS.items() if rule.is_a(kind)):
            terms = _expressions(rule, field)
            codes = [function.partial(x, definitions) if x else "None" for x in terms]
            start = "plain=[\n" if field == "plain" else "[\n"
            arguments.append(start + "".join(f"    {code},\n" for code in codes) + "]")
        if rule.is_a("Holomorphic"):
            arguments.append("holomorphic=True")
        chunks += definitions
        chunks.append(f"register({literal(rule['opName'])}, Partials({', '.join(arguments)}))")
    return "\n".join(chunks) + "\n"


def inactive(records: Records) -> str:
    names = sorted(record["opName"] for record in records.of("Inactive"))
    lines = "".join(f"    {literal(name)},\n" for name in names)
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
            formula = _bare(expression.formula) if expression else "0"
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
