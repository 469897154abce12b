"""The text of pass pipelines, as in `func.func(cse),enzyme{postpasses="canonicalize"}`."""

from __future__ import annotations

import re
from typing import NamedTuple

from enzyme_mlir.errors import Error

_NAME = re.compile(r"\s*([^\s,(){}]*)\s*")
_KEY = re.compile(r"\s*([^\s=]*)(=?)")


class Element(NamedTuple):
    """One pass of a pipeline."""

    name: str
    options: str = ""
    anchors: tuple[str, ...] = ()
    """The names of the ops that it is nested in, outermost first."""

    def __str__(self) -> str:
        text = f"{self.name}{{{self.options}}}" if self.options else self.name
        return "".join(f"{anchor}(" for anchor in self.anchors) + text + ")" * len(self.anchors)


def _skip(text: str, at: int) -> int:
    """Return the end of the quoted string, braced group or single character at `at`."""
    depth = 0
    while at < len(text):
        if text[at] in "\"'":
            at = text.find(text[at], at + 1)
            if at < 0:
                break
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        at += 1
        if depth <= 0:
            return at
    raise Error(f"a brace or quote is never closed in '{text}'")


def parse_pipeline(text: str) -> list[Element]:
    """Return the passes of a pipeline, in order."""
    if re.search("[\0\ud800-\udfff]", text):
        raise Error(f"the pipeline {text!r} is not valid text")
    elements: list[Element] = []
    anchors: list[str] = []
    at, after_element = 0, False
    while at < len(text):
        match = _NAME.match(text, at)
        assert match is not None
        name, at = match[1], match.end()
        mark = text[at : at + 1]
        if (name and after_element) or (not name and mark in ("(", "{", "}")):
            raise Error(f"cannot read the pipeline '{text}' at '{text[match.start() :]}'")
        if mark == "(":
            anchors.append(name)
            at += 1
        elif name:
            start, at = at, _skip(text, at) if mark == "{" else at
            elements.append(Element(name, text[start:at][1:-1], tuple(anchors)))
            after_element = True
        elif mark == ")" and not anchors:
            raise Error(f"the pipeline '{text}' closes a parenthesis that it never opened")
        else:
            if mark == ")":
                anchors.pop()
            at, after_element = at + 1, mark == ")"
    if anchors:
        raise Error(f"the pipeline '{text}' never closes '{anchors[-1]}('")
    return elements


def parse_options(text: str) -> dict[str, str]:
    """Read `key=value key`. One pair of quotes or braces around a value is dropped."""
    options, at = {}, 0
    while (key := _KEY.match(text, at)) and (key[1] or key[2]):
        start = at = key.end()
        while at < len(text) and not text[at].isspace():
            at = _skip(text, at)
        value = text[start:at]
        wrapped = value.startswith(('"', "'", "{")) and _skip(value, 0) == len(value)
        options[key[1]] = value[1:-1] if wrapped else value
    return options
