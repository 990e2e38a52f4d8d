"""Labels that the user names are text, whatever they look like."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ort_ops
from tests.helpers import linear, normal, trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = normal(4, 1)


def classifier(model=None, **options):
    return trainer(model or linear(inputs=1, outputs=3), loss="cross_entropy", **options)


@pytest.fixture(scope="module")
def score():
    """What these class numbers give."""
    unnamed = classifier()
    return lambda numbers: unnamed.evaluate((X, np.array(numbers)))


def as_files(folder, column):
    (folder / "data.csv").write_text(
        "x,target\n" + "".join(f"{float(x)},{c}\n" for x, c in zip(X[:, 0], column, strict=True))
    )
    np.savez(folder / "data.npz", x=X, target=np.array(column))
    pq.write_table(pa.table({"x": X[:, 0], "target": column}), folder / "data.parquet")
    return [folder / f"data.{kind}" for kind in ("csv", "npz", "parquet")]


@pytest.mark.parametrize("numbers", [[2, 0, 1, 2], [0, 1, 1, 0]])
@pytest.mark.parametrize(
    "names", ["NA EU AS", "- + ?", "1 2 3+", "true false null", "01 1 1.0", "a A b", "nan inf 0", "1.500 2.500 #"]
)
def test_named_labels_are_text(names, numbers, score, tmp_path):
    names = names.split()
    column, named = [names[number] for number in numbers], classifier(labels=names)
    for one in (named, classifier(named.export())):
        for data in (*as_files(tmp_path, column), (X, column), (X, np.array(column, "S")), [(X, column)]):
            assert one.evaluate(data) == score(numbers), data


@pytest.mark.parametrize(
    ("names", "column", "numbers"),
    [
        ([-1, 1, 5], [1.0, -1.0, 5.0, 1.0], [1, 0, 2, 1]),
        ([-1, 1, 5], [1, -1, -100, 1], [1, 0, -100, 1]),
        ([1, 2, "3+"], [1, 2, 2, 1], [0, 1, 1, 0]),
        ([1, 2, "3+"], ["1.0", "2.0", "3+", "-100"], [0, 1, 2, -100]),
        ([1, 2, "3+"], [0, 1, 2, 1], [0, 1, 2, 1]),
        (["cat", "dog", "emu"], [0, 1, 2, 1], [0, 1, 2, 1]),
        ([True, False, "maybe"], [True, False, True, True], [0, 1, 0, 0]),
    ],
)
def test_numbers_in_files(names, column, numbers, score, tmp_path):
    one = classifier(labels=names)
    for path in as_files(tmp_path, column):
        assert one.evaluate(path) == score(numbers), path


def test_numbers_in_arrays(score):
    one = classifier(labels=[1, 2, "3+"])
    assert one.evaluate((X, np.array([1, 2, "3+", 1], object))) == score([0, 1, 2, 0])
    with pytest.warns(UserWarning, match="numbers that are also labels"):
        assert one.evaluate((X, np.array([1, 2, 2, 1]))) == score([1, 2, 2, 1])


@pytest.mark.parametrize(
    ("names", "column", "message"),
    [
        (None, ["EU", "NA", "AS", "EU"], r"'NA' in column 'target' on line 3.*--labels"),
        (None, ["1", "2", "3+", "1"], r"'3\+' in column 'target' on line 4.*--labels"),
        (["EU", "AS", "AF"], ["EU", "NA", "AS", "EU"], "'NA' in column 'target' on line 3. Fill"),
        (["1", "2", "3+"], ["1", "3", "3+", "1"], "'3', which is not a known label.*line 3"),
    ],
)
def test_what_is_not_named_is_refused(names, column, message, tmp_path):
    with pytest.raises(ort_ops.Error, match=message):
        classifier(labels=names).evaluate(as_files(tmp_path, column)[0])
