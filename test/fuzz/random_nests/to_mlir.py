"""A tree as the body of an MLIR function, in the styles of several front ends."""

from contextlib import contextmanager
from dataclasses import dataclass

from random_nests.tree import Affine, Assign, Element, For, If, Let, Op, as_generic, parts, walk

SIZES = ("n", "m", "k", "w", "steps")
_ARITHMETIC = {"+": "addf", "-": "subf", "*": "mulf", "/": "divf"}


@dataclass(frozen=True)
class Style:
    real: str
    flags: str
    affine: float
    """The share of loops that are `affine.for`, among those that can be."""
    counts_in_i32: bool
    """Whether the other loops do."""
    has_allocas: bool
    """Whether scalars are in memory, and not in `iter_args`."""
    has_linalg: bool
    """Whether a nest becomes `linalg.generic` where it can."""


def memref(array, real, width=1, lanes="outermost"):
    """Return the type of an array, or of its shadow. `lanes` may also be "apart" or "innermost"."""
    extents = ["?" if x.names else str(x.at({})) for x in array.extents]
    extents = ["?"] if array.layout == "flat" else extents
    strides = ["?"] * (len(extents) - 1) + ["?" if array.layout == "strided" else "1"]
    is_plain = array.layout in ("identity", "flat")
    if width > 1:
        extents, is_plain = [str(width), *extents], is_plain and lanes == "outermost"
        last = str(width) if strides[-1] == "1" else "?"
        strides = ["1", *strides[:-1], last] if lanes == "innermost" else ["?", *strides]
    layout = "" if is_plain else f", strided<[{', '.join(strides)}]>"
    return f"memref<{'x'.join([*extents, real if array.limit is None else 'i32'])}{layout}>"


class Emitter:
    def __init__(self, rng, style):
        self.rng, self.style, self.real = rng, style, style.real
        self.lines, self._depth, self._dimensions, self._scalars = [], 1, [], {}
        self._arguments = {}
        """The block arguments of a `linalg.generic`, for the elements that they stand for."""

    def function(self, block, arrays):
        """Write the statements, and return `total`."""
        self._scalars["alpha"] = "%alpha"
        owned = [x for x in arrays if x.is_local]
        for array in owned:
            extents = ", ".join(self._index(x) for x in array.extents if x.names)
            self._line(f"%{array.name} = memref.alloc({extents}) : {memref(array, self.real)}")
        for array in arrays:
            if self._is_in_memory(array) and not array.rank:
                self._line(f"%{array.name} = memref.alloca() : memref<{self.real}>")
        self._block(block)
        for array in owned:
            self._line(f"memref.dealloc %{array.name} : {memref(array, self.real)}")
        (total,) = (x for x in arrays if x.name == "total")
        self._line(f"return {self._value(total[()])} : {self.real}")
        return "\n".join(self.lines)

    def _line(self, text):
        self.lines.append("  " * self._depth + text)

    def _op(self, text):
        self._line(f"%{len(self.lines)} = {text}")
        return f"%{len(self.lines) - 1}"

    def _is_in_memory(self, array):
        return array.rank or (self.style.has_allocas and array.name != "alpha")

    def _is_affine(self, forms):
        known = (*SIZES, *self._dimensions)
        return self.style.affine and all(name in known for x in forms for name in x.names)

    def _operands(self, forms):
        """Return the head of a map or a set for `forms`, and what it is applied to."""
        names = sorted({name for x in forms for name in x.names})
        groups = [x for x in names if x not in SIZES], [x for x in names if x in SIZES]
        return (
            "({})[{}]".format(*(", ".join(sigil + x for x in group) for group in groups))
            for sigil in ("", "%")
        )

    def _index(self, form):
        total = None
        for name, c in sorted(form.terms, key=lambda term: term[1] < 0):
            term = f"%{name}" if name else self._op(f"arith.constant {abs(c)} : index")
            if name and abs(c) != 1:
                term = self._op(f"arith.muli {term}, {self._index(Affine.of(abs(c)))} : index")
            if total or c < 0:
                op = "addi" if c > 0 else "subi"
                term = self._op(f"arith.{op} {total or self._index(Affine())}, {term} : index")
            total = term
        return total or self._op("arith.constant 0 : index")

    def _place(self, element):
        """Return the dialect of an access, and its operands."""
        array, subscripts = element.array, element.subscripts
        if array.layout != "flat" and self._is_affine(subscripts):
            symbol = {x: f"symbol(%{x})" for x in SIZES}
            indices = [x.spell(lambda name: symbol.get(name, f"%{name}")) for x in subscripts]
            return "affine", f"%{array.name}[{', '.join(indices)}] : {memref(array, self.real)}"
        indices = list(map(self._index, subscripts))
        for extent in array.extents[1:] if array.layout == "flat" else ():
            row = self._op(f"arith.muli {indices[0]}, {self._index(extent)} : index")
            indices[:2] = [self._op(f"arith.addi {row}, {indices[1]} : index")]
        return "memref", f"%{array.name}[{', '.join(indices)}] : {memref(array, self.real)}"

    def _value(self, node):
        match node:
            case Element() if node in self._arguments:
                return self._arguments[node]
            case Element(array) if self._is_in_memory(array):
                return self._op("{}.load {}".format(*self._place(node)))
            case Element(array):
                return self._scalars[array.name]
            case Op("min" | "max" as name, operands):
                x, y = map(self._value, operands)
                test = self._op(
                    f"arith.cmpf {'olt' if name == 'min' else 'ogt'}, {x}, {y} : {self.real}"
                )
                return self._op(f"arith.select {test}, {x}, {y} : {self.real}")
            case Op(name, operands):
                op = f"{'arith' if operands[1:] else 'math'}.{_ARITHMETIC.get(name, name)}"
                values = ", ".join(map(self._value, operands))
                return self._op(f"{op} {values}{self.style.flags} : {self.real}")
        return self._op(f"arith.constant {node:#.17g} : {self.real}")

    @contextmanager
    def _results(self, node):
        """Give the scalars that `node` changes, what defines its results, and their types."""
        written = (x.target.array.name for x, _ in walk([node]) if isinstance(x, Assign))
        names = [x for x in dict.fromkeys(written) if x in self._scalars]
        results = {x: f"%{x}.after{len(self.lines)}.{self._depth}" for x in names}
        types = f" -> ({', '.join([self.real] * len(names))})" if names else ""
        yield names, f"{', '.join(results.values())} = " if names else "", types
        self._scalars |= results

    def _region(self, opening, block, dialect, yielded, arguments=()):
        outer, self._scalars = self._scalars, self._scalars | dict(arguments)
        self._line(opening + " {")
        self._depth += 1
        self._block(block)
        if yielded:
            values = ", ".join(self._scalars[x] for x in yielded)
            self._line(f"{dialect}.yield {values} : {', '.join([self.real] * len(yielded))}")
        self._depth -= 1
        self._line("}")
        self._scalars = outer

    def _bound(self, function, forms, is_affine):
        if is_affine:
            head, operands = self._operands(forms)
            results = ", ".join(x.spell() for x in forms)
            return (
                f"{function} " * (len(forms) > 1) + f"affine_map<{head} -> ({results})>{operands}"
            )
        values = ", ".join(map(self._index, forms))
        return values if len(forms) == 1 else self._op(f"arith.{function}si {values} : index")

    def _for(self, node):
        can_be_affine = self._is_affine(node.lowers + node.uppers)
        is_affine = can_be_affine and self.rng.random() < self.style.affine
        lower = self._bound("max", node.lowers, is_affine)
        upper = self._bound("min", node.uppers, is_affine)
        step = node.step if is_affine else self._index(Affine.of(node.step))
        dialect = "affine" if is_affine else "scf"
        self._dimensions += [node.name] if is_affine else []
        counter, suffix, casts = f"%{node.name}", "", []
        if not is_affine and self.style.counts_in_i32:
            lower, upper, step = (
                self._op(f"arith.index_cast {x} : index to i32") for x in (lower, upper, step)
            )
            casts = [f"{counter} = arith.index_cast {counter}.int : i32 to index"]
            counter, suffix = f"{counter}.int", " : i32"
        with self._results(node) as (names, results, types):
            carries = {x: f"%{x}.{node.name}" for x in names}
            inits = ", ".join(f"{carry} = {self._scalars[x]}" for x, carry in carries.items())
            head = f"{results}{dialect}.for {counter} = {lower} to {upper} step {step}"
            head += f" iter_args({inits}){types}" if names else ""
            self._region(head + suffix, [*casts, *node.body], dialect, names, carries)

    def _if(self, node):
        dialect, sides = "scf", (node.less, node.greater)
        if not isinstance(node.less, Affine):
            test = self._op(f"arith.cmpf olt, {', '.join(map(self._value, sides))} : {self.real}")
        elif self._is_affine(sides) and self.rng.random() < 0.5:
            head, operands = self._operands(sides)
            slack = (node.greater - node.less - 1).spell()
            dialect, test = "affine", f"affine_set<{head} : ({slack} >= 0)>{operands}"
        else:
            test = self._op(f"arith.cmpi slt, {', '.join(map(self._index, sides))} : index")
        with self._results(node) as (names, results, types):
            self._region(f"{results}{dialect}.if {test}{types}", node.body, dialect, names)
            if names or node.otherwise:
                self._region("else", node.otherwise, dialect, names)

    def _generic(self, loops, statement):
        target, names = statement.target, [x.name for x in loops]
        reads = [x for x in parts(statement.value) if isinstance(x, Element) and x.subscripts]
        inputs = list(dict.fromkeys(x for x in reads if x.array is not target.array))
        arguments = {x: f"%element{i}" for i, x in enumerate([*inputs, target])}
        self._arguments = {x: arguments.get(x, arguments[target]) for x in reads}

        def operands(group, elements):
            values = ", ".join(f"%{x.array.name}" for x in elements)
            types = ", ".join(memref(x.array, self.real) for x in elements)
            return f" {group}({values} : {types})" if elements else ""

        places = (", ".join(index.spell() for index in x.subscripts) for x in arguments)
        maps = ", ".join(f"affine_map<({', '.join(names)}) -> ({x})>" for x in places)
        kinds = (
            '"parallel"' if Affine.of(x) in target.subscripts else '"reduction"' for x in names
        )
        self._line(f"linalg.generic {{indexing_maps = [{maps}],")
        self._line(f"    iterator_types = [{', '.join(kinds)}]}}")
        self._line(f"   {operands('ins', inputs)}{operands('outs', [target])} {{")
        self._line(f"^bb0({', '.join(f'{x}: {self.real}' for x in arguments.values())}):")
        self._line(f"linalg.yield {self._value(statement.value)} : {self.real} }}")
        self._arguments = {}

    def _block(self, block):
        for node in block:
            match node:
                case str():
                    self._line(node)
                case Assign(target, value) if self._is_in_memory(target.array):
                    stored, (dialect, place) = self._value(value), self._place(target)
                    self._line(f"{dialect}.store {stored}, {place}")
                case Assign(target, value):
                    self._scalars[target.array.name] = self._value(value)
                case Let(name, element, body):
                    self._line(f"%{name} = arith.index_cast {self._value(element)} : i32 to index")
                    self._block(body)
                case For() if self.style.has_linalg and (nest := as_generic(node)):
                    self._generic(*nest)
                case For():
                    self._for(node)
                case If():
                    self._if(node)
