"""The code in the README and the manual runs and prints what they show, and their links work."""

import re
import shutil
from pathlib import Path

import manual_pages
import numpy as np
import pytest
from manual_pages import PAGES, ROOT

from enzyme_mlir.passes.manager import OURS
from enzyme_mlir.passes.pipelines import to_llvm

GIVEN = Path(__file__).with_name("Inputs")
"""The files that pages speak of as the reader's own, and do not show."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(GIVEN, tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "test/backends/cuda/Inputs/version1.cuda", tmp_path / "ensemble.cuda")
    np.save(tmp_path / "u.npy", np.arange(4.0))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def marked(page):
    return pytest.param(page, marks=[pytest.mark.jax] * (page.stem in ("jax", "stablehlo")))


@pytest.mark.parametrize("page", [*map(marked, PAGES)], ids=lambda x: x.name)
def test_the_code_runs(page, folder):
    manual_pages.run(page, {"source": (GIVEN / "model.mlir").read_text()})


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", "prints"),
        ("```sh\necho 1\n```\n\n```text\n2\n```\n", "prints"),
        ("```sh\ncat missing.mlir | cat\ntrue\n```\n", "missing.mlir"),
        ("```mlir\nfunc.func @f() -> f64 { return }\n```\n", "has 0 operands"),
    ],
)
def test_a_wrong_page_fails(text, error, folder):
    (page := Path("page.md")).write_text(text)
    with pytest.raises(Exception, match=error):
        manual_pages.run(page, {})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_readme_links_every_page():
    assert not [x.name for x in PAGES[1:] if f"(docs/{x.name})" not in prose(PAGES[0])]


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_the_files_that_it_names_exist(page):
    names = re.findall(r"`([\w.-]+/[\w./-]+)`", prose(page))
    folders = (ROOT, ROOT / "enzyme_mlir")
    assert not [x for x in names if not any((folder / x).exists() for folder in folders)]


def test_the_tour_names_the_stages_in_order_and_the_optimizations_in_italics():
    text = (
        prose(ROOT / "docs/architecture.md").partition("## From text to")[2].partition("\n## ")[0]
    )
    cells = " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))
    flags = dict.fromkeys(x.partition("{")[0] for x in to_llvm(hosted=True, check_bounds=True))
    assert re.findall(r"(\*?)`(.*?)`", cells) == [
        ("*" * (OURS[x].kind == "Optimization"), x.removeprefix("enzyme-"))
        for x in flags
        if x in OURS
    ]
