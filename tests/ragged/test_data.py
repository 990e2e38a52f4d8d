"""Ragged as data: its conversions, against plain Python and pyarrow."""

import pickle
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ort_ops
from ort_ops import Ragged

DOCUMENTS = [[[1, 2, 3], [4, 5, 6]], [[7], [8]]]
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def nested(levels, least=0):
    """A list of sequences, whose inner sequences have at least `least` entries."""
    entries = st.integers(-99, 99)
    for level in range(levels + 1):
        entries = st.lists(entries, min_size=least if level < levels - 1 else 0, max_size=3)
    return st.tuples(st.just(levels), entries)


def refused(message):
    return pytest.raises(ort_ops.Error, match=re.escape(message))


def test_two_levels_by_hand():
    ragged = Ragged.from_lists(DOCUMENTS)
    assert ragged.values.tolist() == list(range(1, 9))
    assert [level.tolist() for level in ragged.offsets] == [[0, 2, 4], [0, 3, 6, 7, 8]]
    assert [level.tolist() for level in ragged.lengths] == [[2, 2], [3, 3, 1, 1]]
    assert list(ragged.to_dict("x")) == ["x", "x.offsets.0", "x.offsets.1"]
    padded, mask = ragged.to_padded(-1)
    assert padded.tolist() == [[[1, 2, 3], [4, 5, 6]], [[7, -1, -1], [8, -1, -1]]]
    assert mask.tolist() == (padded > 0).tolist()
    assert Ragged(Ragged(ragged.values, [0, 3, 6, 7, 8]), [0, 2, 4]).to_lists() == DOCUMENTS


@quick
@given(nested(1) | nested(2) | nested(3), st.slices(4))
def test_every_form_holds_the_same_lists(case, part):
    levels, lists = case
    ragged, kind = Ragged.from_lists(lists, levels, "int64"), pa.int64()
    for _ in range(levels):
        kind = pa.list_(kind)
    column = pa.array(lists, kind)
    assert ragged.to_arrow().to_pylist() == lists
    for twin in (
        ragged,
        Ragged.from_lengths(ragged.values, ragged.lengths),
        Ragged.from_dict(ragged.to_dict("x"), "x"),
        Ragged.from_arrow(ragged.to_arrow()),
        Ragged.from_arrow(pa.chunked_array([column[:1], column[1:1], column[1:]])),
        Ragged.from_lists(list(ragged), levels),
        pickle.loads(pickle.dumps(ragged)),
    ):
        assert twin.to_lists() == lists
    assert Ragged.from_arrow(column[1:]).to_lists() == lists[1:]
    assert ragged[part].to_lists() == lists[part]
    assert [each.tolist() if levels == 1 else each.to_lists() for each in ragged] == lists


@quick
@given(nested(1) | nested(2, least=1) | nested(3, least=1))
def test_padding_comes_off_again(case):
    levels, lists = case
    assert Ragged.from_padded(*Ragged.from_lists(lists, levels).to_padded()).to_lists() == lists


def test_a_mask_may_have_holes_and_an_inner_sequence_without_rows_is_padding():
    padded = np.arange(8).reshape(2, 2, 2)
    assert Ragged.from_padded(padded, [[[0, 0], [0, 1]], [[0, 0], [0, 0]]]).to_lists() == [[[3]], []]


def test_rows_may_have_a_shape():
    arrays = [np.ones((2, 3), np.float32), [], np.zeros((1, 3), np.float32)]
    ragged = Ragged.from_lists(arrays)
    assert (ragged.values.shape, ragged.values.dtype, len(ragged)) == ((3, 3), np.float32, 3)
    assert Ragged.from_lists(ragged.to_lists(), levels=1).values.shape == (3, 3)
    assert ragged.to_arrow().type == pa.large_list(pa.list_(pa.float32(), 3))
    assert Ragged.from_arrow(ragged.to_arrow()[2:]).values.tolist() == [[0, 0, 0]]
    assert Ragged.from_arrow(pa.array(ragged.to_lists()), levels=1).values.shape == (3, 3)
    assert ragged[[2, 0]].lengths[0].tolist() == [1, 2]
    assert ragged[np.array([True, False, False])].to_lists() == [ragged[-3].tolist()]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[9], [1, 2], [], [3]], pa.large_list(pa.int8()))[1:],
        pa.ListViewArray.from_arrays([1, 0, 0], [2, 0, 1], [3, 1, 2]),
        pa.ListArray.from_arrays([1, 3, 3, 4], [None, 1, 2, 3, None]),  # nulls that no list holds
        pa.ListArray.from_arrays([0, 2, 2, 3], pa.array([1, 2, 3]).dictionary_encode()),
    ],
)
def test_arrows_other_layouts(column):
    assert Ragged.from_arrow(column).to_lists() == [[1, 2], [], [3]]


def test_an_arrow_column_without_chunks_is_empty():
    assert Ragged.from_arrow(pa.chunked_array([], pa.list_(pa.int64()))).to_lists() == []


ROWS = [10, 20, 30]
MISTAKES = {
    "Offsets[0] is 1, but offsets must start at 0. Are these lengths?": lambda: Ragged(ROWS, [1, 0, 2]),
    "Offsets[1] is -1, but offsets must never decrease": lambda: Ragged(ROWS, [0, -1, 1, 3]),
    "Offsets[3] is 9, but the last offset must equal the number of rows, 3.": lambda: Ragged(ROWS, [0, 1, 1, 9]),
    "the number of rows, 3. Are these lengths?": lambda: Ragged(ROWS, [0, 1, 2]),
    "level 0: Offsets[1] is 3, but the last offset must equal the number of sequences in the next level, 2.": (
        lambda: Ragged(ROWS, [[0, 3], [0, 1, 3]])
    ),
    "Offsets[1] is 1.5, but must be a whole number": lambda: Ragged(ROWS, [0, 1.5, 3]),
    "needs at least the entry 0": lambda: Ragged(ROWS, []),
    "add up to 5, but there are 3 rows. Are these offsets?": lambda: Ragged.from_lengths(ROWS, [0, 1, 1, 3]),
    "use Ragged.from_lists": lambda: Ragged([[1], [2, 3]], [0, 2]),
    "The entry [1] is None": lambda: Ragged.from_lists([[1], None]),
    "The entry [1][0] is 2, but must be a sequence": lambda: Ragged.from_lists([[[1]], [2]]),
    "The row [1][1] holds None": lambda: Ragged.from_lists([[1], [2, None]]),
    "The row [1][0] differs in shape": lambda: Ragged.from_lists([np.ones((1, 2)), np.ones((1, 3))]),
    "Split text": lambda: Ragged.from_lists(["word"]),
    "hold 1.5, which int64 cannot hold": lambda: Ragged.from_lists([[1.5]], dtype="int64"),
    "takes one index": lambda: Ragged(ROWS, [0, 3])[0, 1],
    "a mask with an entry for each of the 1": lambda: Ragged(ROWS, [0, 3])[[True, False]],
    "levels is 0": lambda: Ragged.from_lists([[1]], 0),
    "a null in entry 1": lambda: Ragged.from_arrow(pa.array([[1], None])),
    "a null in entry 2": lambda: Ragged.from_arrow(pa.chunked_array([[[[1]]], [[], [[2], [3, None]]]])),
    "rows of different lengths, first in entry 1": lambda: Ragged.from_arrow(pa.array([[[1]], [[2, 3]]]), 1),
    "type int64, but needs lists": lambda: Ragged.from_arrow(pa.array([1])),
    "holds struct<a: int64>": lambda: Ragged.from_arrow(pa.array([[{"a": 1}]])),
    "The mask holds -inf": lambda: Ragged.from_padded([[1, 2]], [[0, -np.inf]]),
    "needs [sequences, positions]": lambda: Ragged.from_padded([[1, 2]], [2]),
    "does not start with that": lambda: Ragged.from_padded([[1, 2]], [[1], [1]]),
    "pad_value is nan, which int64 cannot hold": lambda: Ragged(ROWS, [0, 3]).to_padded(np.nan),
    "no tensor 'x.offsets.0'": lambda: Ragged.from_dict({"x": ROWS}, "x"),
    "not one array": lambda: np.asarray(Ragged(ROWS, [0, 3])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with refused(message):
        MISTAKES[message]()
