"""Every rule of StableHLO has a sample, fires on it, and agrees with JAX's own derivatives."""

from functools import partial

import jax
import pytest
from hlo_harness import assert_like_jax
from hlo_samples import SAMPLES
from rule_tables import TABLES

from enzyme_mlir.ir import hlo

OURS = {
    (table, op)
    for table, rules in TABLES.items()
    if table not in ("collective", "may_idle")  # Only JAX's equations use these.
    for op, rule in rules.items()
    if op.startswith(hlo.PREFIXES) or "stablehlo" in getattr(rule, "__module__", "")
}

REVERSED_TWICE = ("pooling", "scatter of factors", "convolution", "scan", "data-dependent while")
"""The samples whose adjoints hold ops or loops of a kind that no sample has itself."""


def claims(sample):
    """An op stands for its rules of the three transforms, or without any, for its expansion."""
    found = set()
    for claim in sample.claims.split():
        only, _, op = claim.rpartition(":")
        op = op if "." in op else f"stablehlo.{op}"
        tables = [only] if only else [x for x in ("forward", "reverse", "batch") if op in TABLES[x]]
        found.update((table, op) for table in tables or ["expansion"])
    return found


@pytest.fixture
def fired(monkeypatch):
    found = set()

    def record(key, rule, *args):
        result = rule(*args)
        found.update([key] * (result is not False))
        return result

    for table, op in OURS:
        monkeypatch.setitem(TABLES[table], op, partial(record, (table, op), TABLES[table][op]))
    return found


def test_every_rule_has_a_sample():
    assert set().union(*map(claims, SAMPLES.values())) == OURS


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, fired):
    if name in ("fma", "mulhi") and jax.__version_info__ < (0, 12):
        pytest.skip(f"this StableHLO has no {name}")
    sample = SAMPLES[name]
    assert_like_jax(sample.function, sample.args, sample.twin, twice=name in REVERSED_TWICE)
    assert not claims(sample) - fired
