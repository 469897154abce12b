"""Writes the requests that the tests in this folder make of a function `@f`."""

import re

import enzyme_mlir

CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in range(8))
NUMBERS = "\n".join(f"%f{n} = arith.constant {n}.0 : f64" for n in range(6))


def program(text):
    """Define %c0 to %c7 and %f0 to %f5 at the start of every function in `text`."""
    return re.sub(r"(func\.func .*\{)\n", rf"\1\n{CONSTANTS}\n{NUMBERS}\n", text)


def _split(kinds):
    return re.findall(r"(?:[^,<]|<(?:[^<>]|<[^<>]*>)*>)+", kinds.replace(" ", ""))


def signature(source, name):
    pattern = rf"func\.func (?:private )?@{name}\((.*?)\)(?: -> \(?(.*?)\)?)?(?: attributes.*)? \{{"
    arguments, results = re.search(pattern, source).groups()
    return [x.split(":", 1)[1] for x in _split(arguments)], _split(results or "")


def wide(kind, width):
    shaped = re.fullmatch(r"(tensor|memref)<(.*?)(?:,strided<.*>)?>", kind)
    return f"{shaped[1]}<{width}x{shaped[2]}>" if shaped else f"tensor<{width}x{kind}>"


def caller(name, op, callee, attributes, operands, results):
    names = [f"%a{i}" for i in range(len(operands))]
    parameters = ", ".join(f"{x}: {kind}" for x, kind in zip(names, operands, strict=True))
    outputs, kinds = ", ".join(f"%r{i}" for i in range(len(results))), ", ".join(results)
    call = f"enzyme.{op} @{callee}({', '.join(names)}) {{{attributes}}}"
    call += f" : ({', '.join(operands)}) -> ({kinds})"
    body = f"{outputs} = {call}\n  return {outputs} : {kinds}" if results else f"{call}\n  return"
    return f"\nfunc.func @{name}({parameters}) -> ({kinds}) {{\n  {body}\n}}\n"


def ask(source, op, activity, returns="", width=1, more="", callee="f", name="main"):
    """Return `source` and a function that holds one request, as in `ask(s, "autodiff", "dup")`."""
    inputs, outputs = signature(source, callee)
    shadow = (lambda kind: wide(kind, width)) if width > 1 else str
    operands, results, seeds, gradients = [], [], [], []
    for kind, how in zip(inputs, activity.split(), strict=True):
        operands += [kind, shadow(kind)] if how.startswith("dup") else [kind]
        gradients += [shadow(kind)] * how.startswith("active")
    for kind, how in zip(outputs, returns.split(), strict=True):
        results += [kind] * (not how.endswith("noneed"))
        results += [shadow(kind)] * (how.startswith("dup") and op == "fwddiff")
        seeds += [shadow(kind)] * how.startswith("active")
    lists = [
        ", ".join(f"#enzyme<activity enzyme_{how}>" for how in hows.split())
        for hows in (activity, returns)
    ]
    attributes = f"activity = [{lists[0]}], ret_activity = [{lists[1]}], width = {width}"
    attributes += f", {more}" if more else ""
    return source + caller(name, op, callee, attributes, operands + seeds, results + gradients)


def ask_batch(source, shape, shared=(), callee="f", name="main"):
    inputs, outputs = signature(source, callee)
    lanes = "x".join(map(str, shape))
    operands = [kind if i in shared else wide(kind, lanes) for i, kind in enumerate(inputs)]
    numbers = ", ".join(str(-(2**63)) if x == "?" else str(x) for x in shape)
    results = [wide(kind, lanes) for kind in outputs]
    attributes = f"batch_shape = array<i64: {numbers}>"
    return source + caller(name, "batch", callee, attributes, operands, results)


def run(source):
    return enzyme_mlir.compile(source)["main"]


def forward(source, *args, **options):
    return run(ask(source, "fwddiff", *args, **options))


def reverse(source, *args, **options):
    return run(ask(source, "autodiff", *args, **options))


def expanded(source):
    """Return the text of the functions that the requests in `source` become."""
    from enzyme_mlir.passes import differentiate

    module = enzyme_mlir.parse(source)
    before = len(module.body.operations)
    differentiate.expand(module.operation)
    return "\n".join(enzyme_mlir.to_text(module).split("\n  func.func")[1 + before :])
