"""`enzyme-run`: compile a file, then call one of its functions or emit its code."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enzyme_mlir import __version__
from enzyme_mlir.cli.console import ArgumentParser, excerpt, load_plugins, read_input, run_command
from enzyme_mlir.cli.supervision import doing
from enzyme_mlir.errors import Error
from enzyme_mlir.files import write_file

if TYPE_CHECKING:
    from mlir import ir

_EXAMPLES = """\
examples:
  enzyme-run square.mlir --entry dsquare 3.0 '[1, 10]'
  enzyme-run heat.mlir --entry step u.npy zeros -o after.npz
  enzyme-run square.mlir --emit asm
  enzyme-run ensemble.mlir --target cuda --emit ptx -o ensemble.ptx
"""
_NUMBER = re.compile(r"-(\d|\.\d|inf|nan)", re.IGNORECASE)
_CUDA_FORMS = ("ptx", "program")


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
        action=argparse.BooleanOptionalAction,
        default=True,
        help="report an access outside a buffer or tensor (the default)",
    )
    parser.add_argument(
        "--memory-budget",
        metavar="SIZE",
        type=str.strip,
        help="checkpoint a loop whose tape would exceed this: 512M, 2G, 25%% (the default) or inf",
    )
    parser.add_argument(
        "--emit",
        choices=("mlir", "llvm", "asm", "object", "remarks", *_CUDA_FORMS),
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


def _call(module: ir.Module, texts: Sequence[str], options: argparse.Namespace) -> dict[str, Any]:
    """Return the results of the call, and then the buffers that it may have written, by name."""
    from enzyme_mlir.cli.values import argument
    from enzyme_mlir.program import Settings, for_target

    settings = Settings(options.check_bounds, options.memory_budget)
    program, entry = for_target(module, options.target, settings), options.entry
    if not entry and len(program) > 1 and "main" not in program:
        raise Error(f"choose a function with --entry: {', '.join(program)}")
    function = program[entry or (next(iter(program)) if len(program) == 1 else "main")]
    signature = function._signature
    given: list[Any] = list(texts)
    if len(texts) == len(signature.arguments):
        for position, slot in enumerate(signature.arguments):
            given[position] = argument(texts[position], slot, signature.title(position))
    hint = "" if options.check_bounds else "; --check-bounds finds bad indices"
    with doing(f"the call of @{signature.name}{hint}"):
        returned = function(*given)
    results = [returned] if len(signature.results) == 1 else returned or []
    values = {f"result{position}": result for position, result in enumerate(results)}
    return values | {f"arg{position}": given[position] for position in sorted(function._written)}


def _emitted(module: ir.Module, options: argparse.Namespace) -> bytes:
    from enzyme_mlir.program import Settings, for_target, translate

    form, settings = options.emit, Settings(options.check_bounds, options.memory_budget)
    if form in ("ptx", "remarks"):
        return for_target(module, options.target, settings).text(form).encode()
    if form != "program":
        return translate(module, form, settings)
    from enzyme_mlir.launcher.archive import to_bytes
    from enzyme_mlir.program import cuda

    return to_bytes(cuda.plan_of(cuda.lowered(module, options.check_bounds)))


def _run(argv: Sequence[str]) -> int:
    # A leading space keeps argparse from taking a negative number for an option.
    options = _parser().parse_intermixed_args([f" {x}" if _NUMBER.match(x) else x for x in argv])
    texts = [text.strip() for text in options.arguments]
    if options.emit and texts:
        raise Error("--emit calls nothing, so it takes no arguments")
    if options.emit in ("object", "program") and options.output is None:
        raise Error(f"--emit {options.emit} needs -o")
    emit, target = options.emit, options.target
    if emit not in (None, "remarks") and (emit in _CUDA_FORMS) != (target == "cuda"):
        forms = "--emit ptx and --emit program go with --target cuda"
        raise Error(f"{forms}, and no other form but remarks does")
    saves = options.output and not options.emit
    if saves and options.output.suffix.lower() not in (".npy", ".npz"):
        raise Error(f"cannot save results to '{options.output}': name a .npy or .npz file")

    from enzyme_mlir import program
    from enzyme_mlir.cli.values import save, show

    load_plugins(options.plugin, options.rules)
    source, filename = read_input(options.file)
    try:
        module = program.read(source, filename)
        if options.emit and options.output:
            write_file(options.output, _emitted(module, options))
        elif options.emit:
            sys.stdout.buffer.write(_emitted(module, options))
        elif options.output:
            save(options.output, _call(module, texts, options))
        else:
            show(_call(module, texts, options))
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
    return run_command("enzyme-run", _run, argv)
