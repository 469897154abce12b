"""Every rule has a sample, fires on it, and gives right values in every context."""

import re
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import rule_samples
from llvm_effort import unoptimised
from rule_contexts import packed
from rule_tables import TABLES

import enzyme_mlir
import enzyme_mlir.autodiff.rules
from enzyme_mlir.analysis.behaviour import VIEWS, handles
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.errors import position_of
from enzyme_mlir.ir import hlo

SAMPLES = rule_samples.by_module()
PACK = 10
"""How many samples share a compilation."""
STATEFUL = re.compile(r"memref|llvm\.ptr|scf\.|affine\.|call |enzyme\.|gpu\.|tensor<\?")
"""Finds memory, control flow and dynamic shapes, which a loop or a callee has to tape."""


def key_for(table, op):
    """Return the entry of a table that serves an op, if any does."""
    return next((key for key in (op, f"{op.split('.')[0]}.*") if key in TABLES[table]), None)


def is_for_stablehlo(key, rule):
    """Those rules need XLA to run, and `stablehlo/test_hlo_rules.py` walks them in the same way."""
    return key.startswith(hlo.PREFIXES) or "stablehlo" in getattr(rule, "__module__", "")


def claims(sample):
    """Return the pairs of a table and an op whose rules must fire on `sample`."""
    found = set()
    for rule in sample.rules:
        only, _, op = rule.rpartition(":")
        tables = [table for table in ([only] if only else TABLES) if key_for(table, op)]
        assert tables, f"a sample names {rule}, which is no rule"
        found.update((table, op) for table in tables)
    return found


def packs():
    """Yield samples that can share a check without loosening it for any of them."""
    for module, samples in SAMPLES.items():
        groups = defaultdict(list)
        for sample in samples:
            coarse = frozenset(re.findall(r"b?f16|f32|llvm\.ptr", sample.text))
            groups[coarse, sample.order, sample.width, sample.lane_by_lane].append(sample)
        found = [
            group[i : i + PACK] for group in groups.values() for i in range(0, len(group), PACK)
        ]
        for number, pack in enumerate(found):
            names = dict.fromkeys(sample.rules[0].split(".", 1)[1] for sample in pack)
            yield pytest.param(pack, id=f"{module}{number}-{'-'.join(names)}")


@pytest.fixture
def fired(monkeypatch):
    """The table, op name and source file of each rule that runs, and of each fallback."""
    found = set()

    def record(table, rule, *args):
        op = args[min(1, len(args) - 1)]
        name, position = op.name, position_of(op.location)
        result = rule(*args)
        if result is not False:
            found.add((table, name, position and position.file))
        return result

    for name, table in TABLES.items():
        for key, rule in table.items():
            monkeypatch.setitem(table, key, partial(record, name, rule))

    def look_up(driver, table, op, find=Differentiator.rule):
        # The reverse rule of a view only vouches for it: the driver repeats the view on the shadow.
        views = (*VIEWS, "ub.poison", "llvm.mlir.zero")
        if table is Reverse.rules and op.name in views and handles(op.results):
            record("reverse", lambda _: None, op)
        return find(driver, table, op)

    monkeypatch.setattr(Differentiator, "rule", look_up)
    fallback = partial(record, "fallback", Batch.lane_by_lane)
    monkeypatch.setattr(Batch, "lane_by_lane", lambda *args: fallback(*args))
    return found


def check(pack):
    """Check in every context. At second order, only a stateful sample needs the contexts."""
    first = pack[0]
    module, args, const = packed(pack, bare=[x for x in pack if x.bare])
    enzyme_mlir.check_derivatives(module, "all", *args, const=const, width=first.width)
    if first.order > 1:
        module, args, const = packed(pack, bare=[x for x in pack if not STATEFUL.search(x.text)])
        with unoptimised():
            enzyme_mlir.check_derivatives(
                module, "all", *args, const=const, width=1, order=first.order
            )


@pytest.mark.parametrize("table", TABLES)
def test_every_rule_has_a_sample(table):
    everything = {claim for samples in SAMPLES.values() for x in samples for claim in claims(x)}
    covered = {key_for(table, op) for claimed, op in everything if claimed == table}
    ours = {key for key, rule in TABLES[table].items() if not is_for_stablehlo(key, rule)}
    missing = " ".join(sorted(ours - covered))
    assert not missing, f"no sample in rule_samples for the {table} rules of: {missing}"


@pytest.mark.parametrize("pack", list(packs()))
def test_samples(pack, fired):
    for sample in pack:
        assert all(rule_samples.WIDTH not in np.shape(x) for x in sample.args), sample.text
    try:
        check(pack)
    except enzyme_mlir.Error:
        for sample in pack:
            try:
                check([sample])
            except enzyme_mlir.Error as error:
                pytest.fail(f"{error}\n{sample.text}", pytrace=False)
        raise
    idle = [
        f"{table}:{op}"
        for k, sample in enumerate(pack)
        for table, op in sorted(claims(sample))
        if (table, op, str(k)) not in fired
    ]
    assert not idle, f"these rules did not fire: {' '.join(idle)}"
    looped = sorted({op for table, op, _ in fired if table == "fallback"})
    assert pack[0].lane_by_lane or not looped, f"these ops ran lane by lane: {' '.join(looped)}"
