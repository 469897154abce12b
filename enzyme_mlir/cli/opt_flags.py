"""The command line of `enzyme-opt`.

It follows LLVM's rules, which `argparse` cannot: one dash or two, passes kept in order, and
`=false` on a boolean.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from enzyme_mlir.errors import Error
from enzyme_mlir.passes.definition import boolean
from enzyme_mlir.passes.generated_passes import PASSES
from enzyme_mlir.passes.syntax import Element

SPLIT_MARKER = "// -----"


@dataclass
class Flags:
    """A flag sets the field of its name, with underscores for dashes."""

    input: str = "-"
    passes: list[Element] = field(default_factory=list)
    o: str = "-"
    rules: list[str] = field(default_factory=list)
    plugin: list[str] = field(default_factory=list)
    pass_pipeline: str | None = None
    split_input_file: str = ""
    verify_diagnostics: bool = False
    verify_each: bool = True
    allow_unregistered_dialect: bool = False
    emit_bytecode: bool = False
    mlir_print_op_generic: bool = False
    mlir_print_debuginfo: bool = False
    mlir_print_local_scope: bool = False
    mlir_print_ir_before: list[str] = field(default_factory=list)
    mlir_print_ir_after: list[str] = field(default_factory=list)
    mlir_print_ir_before_all: bool = False
    mlir_print_ir_after_all: bool = False
    mlir_timing: bool = False
    dump_pass_pipeline: bool = False
    Rpass: str | None = None
    mlir_disable_threading: bool = False
    help: bool = False
    version: bool = False


_HELP = {
    "o": ("FILE", "Write here instead of to standard output"),
    "pass-pipeline": ("TEXT", "Run a pipeline such as 'builtin.module(enzyme,func.func(cse))'"),
    "rules": ("FILE", "Load derivative rules from a TableGen file; may repeat"),
    "plugin": ("FILE_OR_MODULE", "Run Python that registers rules; may repeat"),
    "split-input-file": ("", f"Treat each part between '{SPLIT_MARKER}' lines alone"),
    "verify-diagnostics": ("", "Check diagnostics against expected-error and like comments"),
    "verify-each": ("", "Verify after every pass (default: true)"),
    "allow-unregistered-dialect": ("", "Accept ops, types and attributes of unknown dialects"),
    "emit-bytecode": ("", "Write bytecode"),
    "mlir-print-op-generic": ("", "Print ops in generic form"),
    "mlir-print-debuginfo": ("", "Print locations"),
    "mlir-print-local-scope": ("", "Print attributes and types in place, without aliases"),
    "mlir-print-ir-before": ("PASSES", "Print the IR to standard error before these passes"),
    "mlir-print-ir-after": ("PASSES", "Print the IR to standard error after these passes"),
    "mlir-print-ir-before-all": ("", "Print the IR to standard error before each pass"),
    "mlir-print-ir-after-all": ("", "Print the IR to standard error after each pass"),
    "mlir-timing": ("", "Print the time of each pass to standard error"),
    "dump-pass-pipeline": ("", "Print the passes to standard error, with our pipelines spelt out"),
    "Rpass": ("", "Print remarks on loops and tapes; with =REGEX, those that match"),
    "mlir-disable-threading": ("", "No effect: passes run on one thread"),
    "help": ("", "Print this"),
    "version": ("", "Print the version"),
}
_ALIASES = {"h": "help", "p": "pass-pipeline"}
_BOOLEAN_FIELDS = {each.name for each in fields(Flags) if isinstance(each.default, bool)}


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise Error(f"--Rpass takes a regular expression, and '{text}' is none: {error}") from None


def parse_flags(argv: Sequence[str]) -> Flags:
    flags, words = Flags(), iter(argv)
    inputs: list[str] = []
    for word in words:
        if word == "--":
            inputs += words
        elif word == "-" or not word.startswith("-"):
            inputs.append(word)
        else:
            name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
            name = _ALIASES.get(name, name)
            attribute = name.replace("-", "_")
            if name not in _HELP:
                flags.passes.append(Element(name, value))
            elif attribute in _BOOLEAN_FIELDS:
                setattr(flags, attribute, boolean(value, f"--{name}"))
            elif name == "split-input-file":
                flags.split_input_file = value or SPLIT_MARKER
            elif name == "Rpass":
                flags.Rpass = _pattern(value)
            elif (given := value if equals else next(words, None)) is None:
                raise Error(f"'{word}' needs a value")
            elif name in ("rules", "plugin"):
                getattr(flags, name).append(given)
            elif name in ("mlir-print-ir-before", "mlir-print-ir-after"):
                getattr(flags, attribute).extend(given.split(","))
            else:
                setattr(flags, attribute, given)
    if len(inputs) > 1:
        raise Error(f"expected one input file, but got {', '.join(map(repr, inputs))}")
    if flags.passes and flags.pass_pipeline is not None:
        raise Error(f"--pass-pipeline cannot be combined with '--{flags.passes[0].name}'")
    flags.input = inputs[0] if inputs else "-"
    return flags


def help_text() -> str:
    def row(left: str, right: str) -> str:
        return f"  {left:<33} {right}"

    lines = [
        "usage: enzyme-opt [options] [passes] [FILE]",
        "",
        "Reads MLIR text or bytecode from FILE or standard input, runs the passes in order, and",
        "prints the result. A flag takes one dash or two.",
        "",
        "options:",
    ]
    for name, (value, text) in _HELP.items():
        lines.append(row(f"{'-' if len(name) == 1 else '--'}{name} {value}", text))
    lines += ["", "passes, with options as in --enzyme-wrap='infn=f argTys=enzyme_dup':"]
    for definition in sorted(PASSES, key=lambda x: x.is_stage):
        lines.append(row(f"--{definition.flag}", definition.summary))
        lines += [row(f"    {option.flag}", f"  {option.help}") for option in definition.options]
    lines += ["", "Every pass of MLIR 22 is available too: https://mlir.llvm.org/docs/Passes/"]
    return "\n".join(lines)
