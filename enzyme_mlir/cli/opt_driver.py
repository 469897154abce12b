"""What `enzyme-opt` does with its input: parse, run the passes, report and write."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlir import ir

from enzyme_mlir.cli.console import excerpt, read_input
from enzyme_mlir.cli.expectations import mismatches
from enzyme_mlir.cli.opt_flags import SPLIT_MARKER, Flags
from enzyme_mlir.cli.supervision import doing
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.bytecode import is_bytecode
from enzyme_mlir.dialect.diagnostics import Diagnostic, diagnostics_of, flatten, remarks_by_line
from enzyme_mlir.errors import Error
from enzyme_mlir.files import write_file
from enzyme_mlir.ir import remarks
from enzyme_mlir.passes.manager import expanded, prepare, run_steps
from enzyme_mlir.passes.syntax import Element, parse_pipeline

_MODULE = "builtin.module"


def _elements(flags: Flags) -> list[Element]:
    if flags.pass_pipeline is None:
        return flags.passes
    elements = parse_pipeline(flags.pass_pipeline)
    if any(element.anchors[:1] not in ((_MODULE,), ("any",)) for element in elements):
        raise Error(f"--pass-pipeline must be wrapped in '{_MODULE}(...)' or 'any(...)'")
    return [element._replace(anchors=element.anchors[1:]) for element in elements]


def _parts(text: str, marker: str) -> Iterator[str]:
    """Split at the marker. Blank lines stand in for earlier parts, to keep line numbers."""
    skipped = 0
    for part in text.split(marker) if marker else [text]:
        # What follows a marker on its line, such as more dashes, is no part of the program.
        rest, newline, body = part.partition("\n")
        yield "\n" * skipped + (newline + body if skipped and not rest.strip("-\r ") else part)
        skipped += part.count("\n")


class Driver:
    """One run of the command."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.seconds: dict[tuple[str, ...], float] = {}
        """By the name of a pass, after that of its pipeline."""
        self.running: tuple[str, ...] = ()
        self.diagnostics: list[Diagnostic] = []
        self.context = io.new_context()
        self.context.attach_diagnostic_handler(self._collect)
        elements = _elements(flags)
        self.steps = prepare(elements, self.context, _MODULE, nest=flags.pass_pipeline is None)
        printed = [Element(x) for x in flags.mlir_print_ir_before + flags.mlir_print_ir_after]
        prepare(printed, self.context, _MODULE, nest=True)  # Refuses a misspelt name.
        if flags.dump_pass_pipeline:
            passes = ",\n".join(f"  {part}" for element in elements for part in expanded(element))
            print(f"{_MODULE}(\n{passes}\n)", file=sys.stderr)
        self.data, self.filename = read_input(flags.input)

    def _collect(self, diagnostic: ir.Diagnostic) -> bool:
        self.diagnostics += flatten(diagnostic)
        return True

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        outer, start = self.running, time.perf_counter()
        self.running = (*outer, name)
        self.seconds.setdefault(self.running, 0)
        try:
            yield
        finally:
            self.seconds[self.running] += time.perf_counter() - start
            self.running = outer

    def _text(self, op: ir.Operation) -> str:
        flags = self.flags
        text = io.to_text(
            op,
            generic=flags.mlir_print_op_generic,
            debug_info=flags.mlir_print_debuginfo,
            local_scope=flags.mlir_print_local_scope,
        )
        return text.rstrip("\n") + "\n"

    @contextmanager
    def _observe(self, name: str, op: ir.Operation) -> Iterator[None]:
        def dump(when: str) -> None:
            print(f"// -----// IR Dump {when} {name} //----- //", file=sys.stderr)
            print(self._text(op), file=sys.stderr)

        if self.flags.mlir_print_ir_before_all or name in self.flags.mlir_print_ir_before:
            dump("Before")
        with self._timed(name), doing(f"the pass '{name}'"):
            yield
        if self.flags.mlir_print_ir_after_all or name in self.flags.mlir_print_ir_after:
            dump("After")

    def _transform(self, source: str | bytes) -> bytes:
        allow = self.flags.allow_unregistered_dialect
        with self._timed("Parser"), doing("MLIR's parser"):
            module = io.parse(source, self.filename, context=self.context, allow_unregistered=allow)
        with remarks.collecting(self.flags.Rpass is not None) as found:
            run_steps(self.steps, module.operation, self.flags.verify_each, self._observe)
        self.diagnostics += remarks_by_line(found, self.flags.Rpass or "")
        with self._timed("Output"):
            if self.flags.emit_bytecode:
                return io.to_bytecode(module)
            return self._text(module.operation).encode()

    def _process(self, source: str | bytes) -> tuple[bytes, bool]:
        """Transform one part and report on it. Return the output, and whether all went well."""
        self.diagnostics, output = [], b""
        try:
            output = self._transform(source)
        except Error as error:
            self.diagnostics += diagnostics_of(error)
        text = source if isinstance(source, str) else ""
        if self.flags.verify_diagnostics:
            self.diagnostics = mismatches(text, self.filename, self.diagnostics)
        for diagnostic in self.diagnostics:
            position = diagnostic.position
            print(diagnostic if position else f"enzyme-opt: {diagnostic}", file=sys.stderr)
            if text and position and position.file == self.filename:
                sys.stderr.write(excerpt(text, position))
        return output, all(each.severity != "error" for each in self.diagnostics)

    def _print_timing(self) -> None:
        total = sum(seconds for names, seconds in self.seconds.items() if len(names) == 1)
        print(f"Execution time report\n  {'Wall time':>19}  Name", file=sys.stderr)
        for (*outer, name), seconds in [*self.seconds.items(), (("Total",), total)]:
            name = "  " * len(outer) + name
            print(f"  {seconds:9.4f}s ({seconds / (total or 1):6.1%})  {name}", file=sys.stderr)

    def run(self) -> int:
        flags, data = self.flags, self.data
        if is_bytecode(data):
            results = [self._process(data)]
        else:
            parts = _parts(io.decode(data, self.filename), flags.split_input_file)
            results = [self._process(part) for part in parts]
        succeeded = all(well for _, well in results)
        output = f"\n{SPLIT_MARKER}\n".encode().join(output for output, _ in results)
        if flags.o == "-":
            sys.stdout.flush()
            sys.stdout.buffer.write(output)
        elif succeeded:
            write_file(Path(flags.o), output)
        if flags.mlir_timing:
            self._print_timing()
        return 0 if succeeded else 1
