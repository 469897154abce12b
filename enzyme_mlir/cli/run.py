"""`enzyme-run`: compile a file, then call one of its functions or emit its code."""

from __future__ import annotations

import argparse
import ast
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enzyme_mlir import __version__
from enzyme_mlir.cli.console import ArgumentParser, excerpt, run_command
from enzyme_mlir.errors import Error
from enzyme_mlir.files import read_file, write_file

if TYPE_CHECKING:
    from mlir import ir

    from enzyme_mlir.runtime.signature import Slot

_EXAMPLES = """\
examples:
  enzyme-run square.mlir --entry dsquare 3.0 '[1, 10]'
  enzyme-run heat.mlir --entry step u.npy zeros -o after.npz
  enzyme-run square.mlir --emit asm
  enzyme-run ensemble.mlir --target cuda --emit ptx -o ensemble.ptx
"""
_NUMBER = re.compile(r"-(\d|\.\d|inf|nan)")
_CUDA_FORMS = ("ptx", "program")
_WORDS = {"inf": float("inf"), "nan": float("nan"), "true": True, "false": False}


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="enzyme-run",
        description="Compile an MLIR file for this CPU, and call one of its public functions.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", metavar="FILE", help="MLIR text or bytecode; - is standard input")
    parser.add_argument(
        "arguments",
        metavar="ARGUMENT",
        nargs="*",
        help="a number, a nested list, a .npy file, or for a static shape zeros, ones or eye",
    )
    parser.add_argument(
        "--entry", metavar="NAME", help="the function to call (default: the only one, or main)"
    )
    parser.add_argument(
        "--target",
        choices=("cpu", "cuda", "xla"),
        default="cpu",
        help="what compiles and runs the code",
    )
    parser.add_argument(
        "--check-bounds",
        action="store_true",
        help="report an access outside a buffer or tensor, at some cost in speed",
    )
    parser.add_argument(
        "--emit",
        choices=("mlir", "llvm", "asm", "object", *_CUDA_FORMS),
        help="call nothing, and write the module in this form; ptx and program are for CUDA",
    )
    parser.add_argument(
        "-o",
        dest="output",
        metavar="PATH",
        type=Path,
        help="where to write: for a call, a .npy file for one value or a .npz file for several",
    )
    for flag, value, text in (
        ("--rules", "FILE", "load derivative rules from a TableGen file"),
        ("--plugin", "FILE_OR_MODULE", "run Python that registers rules"),
    ):
        parser.add_argument(flag, metavar=value, action="append", default=[], help=text)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser


def _evaluate(node: ast.expr) -> Any:
    """Evaluate a nested list of numbers, which unlike Python's literals may be inf or nan."""
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_evaluate(item) for item in node.elts]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate(node.operand)
    number = _WORDS[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node)
    if not isinstance(number, (int, float, complex)):
        raise ValueError(number)
    return number


def _load(path: str, slot: Slot) -> Any:
    import numpy as np

    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot read '{path}': {error.strerror}") from None
    except Exception as error:  # NumPy parses the header as Python, which can fail in any way.
        raise Error(f"'{path}' is not a .npy file of numbers: {error}") from None
    # The format has no name for bfloat16, and stores it as two raw bytes.
    is_bfloat = array.dtype == np.dtype("V2") and slot.element.name == "bfloat16"
    return array.view(slot.element) if is_bfloat else array


def _argument(text: str, slot: Slot, name: str) -> Any:
    import numpy as np

    from enzyme_mlir.runtime import arguments
    from enzyme_mlir.runtime.signature import Kind

    if text.endswith(".npy"):
        value = _load(text, slot)
    elif text in ("zeros", "ones", "eye"):
        shape = [extent for extent in (*slot.shape, *slot.vector) if extent is not None]
        if None in slot.shape or slot.kind is Kind.POINTER or (text == "eye" and len(shape) != 2):
            wanted = "two static dimensions" if text == "eye" else "a static shape"
            raise Error(f"{name} cannot be '{text}', which needs {wanted}")
        value = np.eye(shape[0], shape[1]) if text == "eye" else np.full(shape, text == "ones")
        value = value.astype(slot.element)
    else:
        try:
            value = _evaluate(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, KeyError, TypeError, RecursionError):
            raise Error(f"{name} is '{text}': not a number, a list or a .npy file") from None
        if slot.kind is not Kind.SCALAR:
            try:
                dtype = np.dtype(np.float64) if slot.kind is Kind.POINTER else slot.element
                value = arguments.converted(value, dtype)
            except arguments.Mismatch as mismatch:
                raise Error(f"{name} {mismatch}") from None
    return _laid_out(value, slot) if slot.kind is Kind.MEMREF and not slot.vector else value


def _laid_out(array: Any, slot: Slot) -> Any:
    """Copy `array` to the strides that a memref's type demands, since a file has none to give."""
    import numpy as np

    if slot.strides is None or array.ndim != len(slot.strides):
        return np.array(array, order="C")
    pairs = list(zip(array.shape, slot.strides, strict=True))
    span = 1 + sum(max(n - 1, 0) * abs(stride) for n, stride in pairs if stride is not None)
    strides, start = [], 0
    for extent, stride in reversed(pairs):
        if stride is None:
            stride, span = span, span * max(extent, 1)
        strides.append(stride * array.itemsize)
        start -= min(strides[-1], 0) * max(extent - 1, 0)
    copy = np.ndarray(array.shape, array.dtype, np.zeros(span, array.dtype), start, strides[::-1])
    copy[...] = array
    return copy


def _call(module: ir.Module, texts: Sequence[str], options: argparse.Namespace) -> dict[str, Any]:
    """Return the results of the call, and then the buffers that it may have written, by name."""
    from enzyme_mlir.program import for_target

    program, entry = for_target(module, options.target, options.check_bounds), options.entry
    if not entry and len(program) > 1 and "main" not in program:
        raise Error(f"choose a function with --entry: {', '.join(program)}")
    function = program[entry or (next(iter(program)) if len(program) == 1 else "main")]
    signature = function.signature
    given: list[Any] = list(texts)
    if len(texts) == len(signature.arguments):
        for position, slot in enumerate(signature.arguments):
            name = f"argument {position} of @{signature.name} ({slot.text})"
            given[position] = _argument(texts[position], slot, name)
    returned = function(*given)
    results = [returned] if len(signature.results) == 1 else returned or []
    values = {f"result{position}": result for position, result in enumerate(results)}
    return values | {f"arg{position}": given[position] for position in sorted(function.written)}


def _emitted(module: ir.Module, form: str, check_bounds: bool) -> bytes:
    from enzyme_mlir.program import translate

    if form not in _CUDA_FORMS:
        return translate(module, form, check_bounds)
    from enzyme_mlir.backends.cuda import compile_module
    from enzyme_mlir.launcher.archive import to_bytes

    plan = compile_module(module.operation).plan()
    return plan.ptx.encode() if form == "ptx" else to_bytes(plan)


def _save(path: Path, values: dict[str, Any]) -> None:
    import numpy as np

    buffer = io.BytesIO()
    if path.suffix == ".npz":
        np.savez(buffer, **values)
    elif len(values) == 1:
        np.save(buffer, *values.values())
    else:
        raise Error(f"a .npy file holds one value, and the call gave {len(values)}: use .npz")
    write_file(path, buffer.getvalue())


def _print(values: dict[str, Any]) -> None:
    import numpy as np

    for name, value in values.items():
        label = "" if name.startswith("result") else f"{name} = "
        if isinstance(value, np.ndarray):
            options: Any = {"floatmode": "unique", "threshold": sys.maxsize, "max_line_width": 100}
            value = np.array2string(value, separator=", ", prefix=label, **options)
        print(f"{label}{value}")


def _run(argv: Sequence[str]) -> int:
    # A leading space keeps argparse from taking a negative number for an option.
    options = _parser().parse_intermixed_args([f" {x}" if _NUMBER.match(x) else x for x in argv])
    texts = [text.strip() for text in options.arguments]
    if options.check_bounds and options.target != "cpu":
        raise Error("--check-bounds goes only with --target cpu")
    if options.emit and texts:
        raise Error("--emit calls nothing, so it takes no arguments")
    if options.emit in ("object", "program") and options.output is None:
        raise Error(f"--emit {options.emit} needs -o")
    if options.emit and (options.emit in _CUDA_FORMS) != (options.target == "cuda"):
        raise Error("--emit ptx and --emit program go with --target cuda, and no other form does")
    if not options.emit and options.output and options.output.suffix not in (".npy", ".npz"):
        raise Error(f"cannot save results to '{options.output}': name a .npy or .npz file")

    from enzyme_mlir import plugins
    from enzyme_mlir.dialect.io import parse

    plugins.load_all(options.plugin, options.rules)
    filename = "<stdin>" if options.file == "-" else options.file
    source = sys.stdin.buffer.read() if options.file == "-" else read_file(Path(filename))
    try:
        module = parse(source, filename, allow_unregistered=True)
        if options.emit and options.output:
            write_file(options.output, _emitted(module, options.emit, options.check_bounds))
        elif options.emit:
            sys.stdout.buffer.write(_emitted(module, options.emit, options.check_bounds))
        elif options.output:
            _save(options.output, _call(module, texts, options))
        else:
            _print(_call(module, texts, options))
    except MemoryError:
        raise Error("the arguments or results do not fit in memory") from None
    except Error as error:
        if error.position is None or error.position.file != filename:
            raise
        line = excerpt(source.decode("utf-8-sig", errors="replace"), error.position)
        print(f"{error}\n{line}", end="", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command("enzyme-run", lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
