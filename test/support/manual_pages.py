"""Reads the code out of a page of the manual, and runs it as a reader would.

| A fenced block | Is |
| --- | --- |
| whose first line is a comment like `// f.mlir` | Saved under that name. `, continued` appends |
| `python` | Run. The blocks of a page share their names |
| `sh` | Run by bash, but for the lines that install, test or time the project |
| `mlir` | Parsed and verified |
| `c` | Checked by a C compiler, if there is one, after the page's earlier `c` blocks |
| `text` or `mlir`, right after one that ran | What that prints. `...` stands for anything |
"""

import contextlib
import doctest
import io
import os
import re
import shutil
import subprocess
import sysconfig
import tomllib
from dataclasses import dataclass
from pathlib import Path

import enzyme_mlir

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n\s*", re.DOTALL | re.MULTILINE)
_FILE = re.compile(r"(?://|#) (\w+\.\w+)(, continued)?\n")
_CHORE = re.compile(
    r"^(?:\w+=\S+ )?(?:pip |pytest |cmake |python -m |python FOLDER|tools/).*", re.M
)
_NO_GPU = re.compile("NVIDIA driver|no CUDA device|needs the package cuda-bindings")


@dataclass
class Block:
    language: str
    code: str
    line: int
    output: str | None = None

    @property
    def file(self):
        return _FILE.match(self.code)


def blocks(page):
    text, found, end = page.read_text("utf-8"), [], None
    for fence in _FENCE.finditer(text):
        block = Block(*fence.groups(), line=text.count("\n", 0, fence.start()) + 1)
        follows_code = fence.start() == end and found[-1].language in ("python", "sh")
        if follows_code and block.language in ("text", "mlir") and not block.file:
            found[-1].output = block.code
        else:
            found.append(block)
        end = fence.end()
    return found


def listing(page, name):
    """Return the text of a file that a page shows."""
    return "".join(x.code for x in blocks(ROOT / "docs" / page) if x.file and x.file[1] == name)


def run(page, names):
    """Run a page in the current folder, with `names` already defined in Python."""
    c_code = ""
    for block in blocks(page):
        where = f"{page}:{block.line}"
        if block.file:
            with open(block.file[1], "a" if block.file[2] else "w", encoding="utf-8") as file:
                file.write(block.code)
        elif block.language == "python":
            _compare(_python("\n" * block.line + block.code, page, names), block.output, where)
        elif block.language == "sh":
            _compare(_shell(block.code, where), block.output, where)
        elif block.language == "c":
            c_code += block.code
            if shutil.which("cc"):
                command = ["cc", "-fsyntax-only", "-Werror", "-xc", "-"]
                subprocess.run(command, input=c_code, text=True, check=True)
        else:
            _READERS[block.language](block.code)


def _python(code, page, names):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(code, page, "exec"), names)
        except enzyme_mlir.Error as error:
            if page.name != "gpu.md" or not _NO_GPU.search(error.message):
                raise
    return printed.getvalue()


def _shell(code, where):
    for tool in re.findall(r"^tools/\S+", code, re.MULTILINE):
        assert os.access(ROOT / tool, os.X_OK), where
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = ["bash", "-eo", "pipefail", "-c", _CHORE.sub("", code)]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, f"{where}\n{done.stderr}"
    return done.stdout


def _compare(printed, shown, where):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    agrees = shown is None or doctest.OutputChecker().check_output(shown, printed, flags)
    assert agrees, f"{where} prints\n{printed}"


# What is plain text is no code, and the record in architecture.md is one of ours.
_READERS = {"mlir": enzyme_mlir.parse, "toml": tomllib.loads, "tablegen": str, "text": str, "": str}
