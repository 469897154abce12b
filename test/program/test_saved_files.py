"""Files and words as other programs write them."""

import codecs
import re

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.cli import run, values
from enzyme_mlir.generator import records
from enzyme_mlir.runtime.signature import Kind, Slot

MATRIX = np.arange(6).reshape(2, 3)


def loaded(tmp_path, array, dtype):
    with open(tmp_path / "A.NPY", "wb") as file:
        np.save(file, array)
    return values.argument(file.name, Slot(Kind.TENSOR, "", np.dtype(dtype)), "argument 0")


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (MATRIX, "f8"),
        (MATRIX.astype(">f4"), "f8"),
        (np.asfortranarray(MATRIX / 2), "f2"),
        (np.array([np.nan, -np.inf]), "f4"),
        (np.array([0.0, 1.0]), "?"),
        (np.array([-3 + 0j]), "i1"),
        (np.array([2**53]), "c16"),
    ],
)
def test_a_npy_file_converts_without_loss(tmp_path, array, dtype):
    found = loaded(tmp_path, array, dtype)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, array)


@pytest.mark.parametrize(
    ("array", "dtype", "cause"),
    [
        (np.array([0.5, 0.1]), "f4", "has 0.1 at [1], and float32 cannot hold that exactly"),
        (np.array([2**53 + 1]), "f8", "has 9007199254740993 at [0]"),
        (np.array([2**63 - 1]), "f8", "has 9223372036854775807 at [0]"),
        (np.array([[1, 300]]), "i1", "has 300 at [0, 1]"),
        (np.array([2**64 - 1], "u8"), "i4", "has 18446744073709551615 at [0]"),
        (np.array(np.nan), "i8", "has nan, and int64"),
        (np.array([1j]), "f8", "has 1j at [0]"),
        (np.array(["1"]), "f8", "holds <U1, and not numbers"),
    ],
)
def test_a_npy_file_that_would_change_is_refused(tmp_path, array, dtype, cause):
    with pytest.raises(enzyme_mlir.Error, match=re.escape(f"A.NPY', which {cause}")):
        loaded(tmp_path, array, dtype)


def test_words_for_numbers_may_have_any_case(tmp_path):
    source = "func.func @f(%x: tensor<3xf64>, %y: f64) -> (tensor<3xf64>, f64) {{ {} }}"
    (tmp_path / "f.mlir").write_text(source.format("return %x, %y : tensor<3xf64>, f64"))
    words = [tmp_path / "f.mlir", "[NaN, +Inf, -Infinity]", "-Inf", "-o", tmp_path / "R.NPZ"]
    assert run.main(list(map(str, words))) == 0
    with np.load(tmp_path / "R.NPZ") as saved:
        np.testing.assert_array_equal(saved["result0"], [np.nan, np.inf, -np.inf])
        assert saved["result1"] == -np.inf


def test_tablegen_files_may_have_byte_order_marks(tmp_path):
    (tmp_path / "a.td").write_bytes(codecs.BOM_UTF8 + b'include "b.td"\r\ndef x : Rule;\r\n')
    (tmp_path / "b.td").write_bytes(codecs.BOM_UTF8 + b"class Rule;")
    (found,) = records.load(tmp_path / "a.td").of("Rule")
    assert found.position[:2] == (str(tmp_path / "a.td"), 2)
    (tmp_path / "b.td").write_text("\ufeffclass\xa0Rule;", encoding="utf-8")
    with pytest.raises(enzyme_mlir.Error, match=r"\(U\+00A0 NO-BREAK SPACE\)") as caught:
        records.load(tmp_path / "a.td")
    assert caught.value.position == (str(tmp_path / "b.td"), 1, 6)


@pytest.mark.parametrize(
    ("character", "named"),
    [
        ("`", "'`'"),
        ("\u2212", "'\u2212' (U+2212 MINUS SIGN)"),
        ("\u200b", "(U+200B ZERO WIDTH SPACE)"),
    ],
)
def test_an_unexpected_character_is_named(character, named):
    with pytest.raises(enzyme_mlir.Error) as caught:
        enzyme_mlir.parse(f'// \xe9\nmodule attributes {{a.b = "\xe9", a.c = {character}1}} {{}}')
    assert caught.value.message == f"unexpected character {named}"
