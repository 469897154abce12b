"""Limits of the reader, and its answer to damaged input: a module or an `Error`, nothing else."""

import os
import random
import re
from pathlib import Path

import pytest

from enzyme_mlir import Error, parse, to_text
from enzyme_mlir.dialect.io import new_context, to_bytecode
from enzyme_mlir.dialect.limits import MAX_AFFINE_OPERATORS, MAX_ALIAS_DEPTH, MAX_ALIAS_USES
from enzyme_mlir.dialect.source import MAX_DEPTH

MUTATIONS = int(os.environ.get("ENZYME_FUZZ_MUTATIONS", "1500"))
SAMPLES = sorted(x for x in Path(__file__).parent.glob("*.mlir") if "stablehlo" not in x.name)


def nested(depth: int) -> str:
    return "module {\n" * depth + "}\n" * depth


def test_nesting_up_to_the_limit() -> None:
    assert to_text(parse(nested(MAX_DEPTH))).count("module") == MAX_DEPTH


@pytest.mark.parametrize("text", [nested(20_000), "!t = " + "tuple<" * 20_000, "#a = " + "[" * 999])
def test_deeper_nesting_is_refused(text: str) -> None:
    with pytest.raises(Error, match=f"nesting is deeper than {MAX_DEPTH} levels"):
        parse(text)


def alias_chain(link: str, first: str, length: int) -> str:
    return f"#a0 = {first}\n" + "".join(f"#a{n + 1} = {link.format(n)}\n" for n in range(length))


def test_aliases_nest_up_to_the_limit() -> None:
    use = f"func.func private @f() attributes {{a = #a{MAX_ALIAS_DEPTH}}}"
    printed = to_text(parse(alias_chain("[#a{}]", "1", MAX_ALIAS_DEPTH) + use))
    assert printed.count("[") == MAX_ALIAS_DEPTH, MAX_ALIAS_USES
    with pytest.raises(Error, match="nesting through aliases") as caught:
        parse(alias_chain("[#a{}]", "1", 50_000))
    assert caught.value.position.line == MAX_ALIAS_DEPTH + 2


@pytest.mark.parametrize(
    ("link", "first"), [("[#a{0}, #a{0}]", "1"), ("loc(callsite(#a{0} at #a{0}))", "loc(unknown)")]
)
def test_aliases_that_double_at_each_link(link: str, first: str) -> None:
    use = "func.func private @f() attributes {a = #a10}"
    assert "@f" in to_text(parse(alias_chain(link, first, 10) + use))
    with pytest.raises(Error, match=f"20:.* #a19 uses more than {MAX_ALIAS_USES:,} aliases"):
        parse(alias_chain(link, first, 100) + use)


def test_a_deep_location_still_gives_a_position() -> None:
    chain = alias_chain('loc("call"(#a{}))', 'loc("model.py":7:3)', 990)
    with pytest.raises(Error) as caught:
        parse(chain + '"enzyme.what"() : () -> () loc(#a990)')
    assert caught.value.position == ("model.py", 7, 3)


@pytest.mark.parametrize(
    "template",
    [
        "func.func private @f() attributes {a = affine_map<(d0) -> (SIGNS d0)>}",
        "func.func private @f() attributes {a = affine_set<(d0) : (d0 >= 0, SIGNS d0 >= 0)>}",
        "func.func @f(%m: memref<?xf64>, %i: index) {"
        "  %x = affine.load %m[SIGNS %i] : memref<?xf64> return }",
    ],
)
def test_the_limit_on_affine_operators(template: str) -> None:
    assert "@f" in to_text(parse(template.replace("SIGNS", "- " * MAX_AFFINE_OPERATORS)))
    with pytest.raises(Error, match=f"more than {MAX_AFFINE_OPERATORS} operators"):
        parse(template.replace("SIGNS", "-" * 200_000))


def test_the_limit_on_elements() -> None:
    template = "// tensor<{0}x{0}xf64>\nfunc.func private @f(memref<?x{0}x0x4xf64>)"
    assert "memref" in to_text(parse(template.format(2**54)))
    with pytest.raises(Error, match=r"2:22: error: this type has more than [\d,]+ elements"):
        parse(template.format(2**62))


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("() attributes {a = array<index: 4>}", "1:46: error: an array must hold one of i1, i8"),
        ("() attributes {a = array<f16>}", "1:46: error: an array must hold one of"),
        ("(!enzyme.Cache<>)", "1:22: error: expected !enzyme.Cache<type>"),
        ("(memref<2xf64>, !enzyme.Gradient<f46>)", "1:37: error: expected !enzyme.Gradient<type>"),
    ],
)
def test_what_mlir_would_take_and_then_abort_on(rest: str, message: str) -> None:
    with pytest.raises(Error, match=message):
        parse(f"func.func private @f{rest}")


def test_explicit_locations_are_kept() -> None:
    with pytest.raises(Error) as caught:
        parse('"enzyme.what"() : () -> () loc("model.py":7:3)', "a.mlir")
    assert caught.value.position == ("model.py", 7, 3)


def test_truncated_bytecode() -> None:
    data = to_bytecode(parse(SAMPLES[-1].read_bytes()))
    for length in (4, len(data) // 2, len(data) - 1):
        with pytest.raises(Error, match=r"cannot read the bytecode in 'a\.bc'"):
            parse(data[:length], "a.bc")


@pytest.mark.parametrize(
    "text",
    [
        r'func.func private @"\FF"()',
        r'"enzyme.\FF"() : () -> ()',
        r'func.func private @f() loc("\FF":1:1)',
        r'func.func private @f() attributes {a, "\FF" = 1}',
    ],
)
def test_names_must_be_utf8(text: str) -> None:
    with pytest.raises(Error, match="this name is not valid UTF-8"):
        parse(text)


def test_strings_may_hold_any_bytes() -> None:
    assert r'("\FF\00")' in to_text(parse(r'llvm.mlir.global constant @g("\FF\00")'))


def mutated(text: str, rng: random.Random) -> str:
    tokens = re.findall(r"\s+|[\w.]+|.", text)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        like = [token for token in tokens if token[:1].isalnum() == tokens[at][:1].isalnum()]
        tokens[at] = rng.choice(["", rng.choice(like), rng.choice(like), tokens[at] * 2])
    return "".join(tokens if rng.random() < 0.95 else tokens[:at])


def test_mutations_are_refused_or_round_trip() -> None:
    texts = (re.sub(r"^ *// [A-Za-z].*\n", "", p.read_text("utf-8"), flags=re.M) for p in SAMPLES)
    parts = [part for text in texts for part in text.split("// -----")]
    rng, context, accepted = random.Random(0), new_context(), 0
    for part in rng.choices(parts, [len(part) for part in parts], k=MUTATIONS):
        text = mutated(part, rng)
        try:
            printed = to_text(parse(text, context=context))
        except Error as error:
            assert error.position is not None, text
        else:
            assert to_text(parse(printed, context=context)) == printed, text
            accepted += 1
    assert accepted > 0
