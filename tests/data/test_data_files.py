import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ort_ops
from ort_ops import DataFile
from ort_ops.data import spool
from tests.helpers import assert_same_bits, linear, normal, trainer

CLEAN = "width,mass,age,kind\n0.5,1234.5,3,cat\n-1.25,2.0,4,dog\n2.75,0.125,5,emu\n1.5,7.5,6,cat\n"
X = np.array([[0.5, 1234.5, 3], [-1.25, 2, 4], [2.75, 0.125, 5], [1.5, 7.5, 6]])
KINDS = ["cat", "dog", "emu", "cat"]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def classifier():
    return trainer(linear(outputs=3), loss="cross_entropy", optimizer="sgd")


def weights_after(data, one=None, **keywords):
    one = one or classifier()
    one.fit(data, epochs=2, batch_size=3, progress=False, **keywords)
    return one.weights()


@pytest.fixture(scope="module")
def expected():
    return weights_after((X, [0, 1, 2, 0]))


def written(tmp_path, contents, name="data.csv"):
    (path := tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def each_line(text, change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines()))


AS_PEOPLE_SAVE_IT = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "quoted decimal commas": each_line(EUROPEAN, lambda n, line: '"' + line.replace(";", '","') + '"'),
    "thousands": EUROPEAN.replace("1234", "1.234"),
    "thousands with commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic numbers": EUROPEAN.replace("1234", "1\u202f234").replace("-", "\u2212"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "spaces": CLEAN.replace(",", "   "),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "Windows code page": EUROPEAN.replace("mass", "Größe").encode("cp1252"),
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "title rows": "Animals, by kind;;;\nkind;;;\nExported: 2 May, 10:00\n\n" + EUROPEAN,
    "blank rows and comments": CLEAN.replace("dog\n", "dog\n\n,,,\n  \n# checked\n") + "\n\n",
    "letter case and spacing": CLEAN.replace("kind", " KIND ").replace("6,cat", "6 , Cat "),
    "accents composed or not": CLEAN.replace("3,cat", "3,c\u00e2t").replace("6,cat", "6,ca\u0302t"),
    "full-width characters": CLEAN.replace("0.5", "\uff10\uff0e\uff15").replace("kind", "\uff4bind"),
    "pandas' index": each_line(CLEAN, lambda n, line: f"{n - 1 if n else ''},{line}"),
    "empty columns at the end": each_line(CLEAN, lambda n, line: line + ",,"),
    "target first": each_line(CLEAN, lambda n, line: ",".join(np.roll(line.split(","), 1))),
    "numpy's header": "# " + CLEAN,
    "two files joined": CLEAN.replace("dog\n", "dog\nwidth,mass,age,kind\n"),
    "class numbers": CLEAN.replace("cat", "0").replace("dog", "1.0").replace("emu", "2"),
}


@pytest.mark.parametrize("case", AS_PEOPLE_SAVE_IT)
def test_a_csv_as_people_save_it_gives_the_same_weights(case, tmp_path, expected):
    assert_same_bits(weights_after(DataFile(written(tmp_path, AS_PEOPLE_SAVE_IT[case]), target="kind")), expected)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "has no rows"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'. Did you mean 'kinds'"),
        (CLEAN.partition("\n")[2], "Add a header row"),
        ("1,2,3,0\n4,5,6,1\n", "Add a header row"),
        (CLEAN.replace("2.0", ""), "nothing in column 'mass' on line 3"),
        (CLEAN.replace("2.0", "NaN"), "'NaN' in column 'mass' on line 3"),
        (CLEAN.replace("2.0", "2 kg"), "'2 kg' in column 'mass' on line 3, but needs a number"),
        (CLEAN.replace("2.0", "2_0"), "'2_0' in column 'mass'"),
        (CLEAN.replace("dog", "N/A"), "'N/A' in column 'kind' on line 3"),
        (CLEAN.replace("dog", "1"), "text labels in column 'kind', but the number '1' on line 3"),
        (CLEAN.replace("6,cat", "6,cta"), "4 labels.*tells 3 classes apart"),
        (CLEAN.replace("2.0", "2,0"), "5 cells on line 3.*Decimal commas need quotes"),
        (CLEAN + "Total: 4 animals\n", "1 cell on line 6, starting 'Total"),
        (EUROPEAN.replace("2,0", "2.5"), "'2.5' in column 'mass' on line 3.*decimal mark is ','"),
        ("a;b;c;kind\n1.234;2;3;cat\n4;5;6;dog\n", "'1.234' on line 2.*--decimal"),
        (CLEAN.replace("age", "mass"), "two columns named 'mass'"),
        (each_line(CLEAN, lambda n, line: f"{n or 'id'},{line}"), "4 values a row for 'x', from 'id'.*--ignore"),
        (CLEAN.replace("dog", '"dog'), "line 3"),
        (pickle.dumps([1]), "is a pickle"),
        (b"PK\x03\x04 cut short", "truncated"),
        (b"PAR1 cut short", "not a Parquet file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_cannot_be_read_safely_gets_a_message_with_the_cause(contents, message, tmp_path):
    with pytest.raises(ort_ops.Error, match=message):
        weights_after(DataFile(written(tmp_path, contents), target="kind"))


@pytest.mark.parametrize(("decimal", "number"), [(".", 1.234), (",", 1234)])
def test_the_decimal_mark_can_be_given(decimal, number, tmp_path):
    path, one = written(tmp_path, "a;b;c;target\n1.234;2;3;1\n"), classifier()
    assert one.evaluate(DataFile(path, decimal=decimal)) == one.evaluate(([[number, 2, 3]], np.array([1])))


def test_a_later_table_is_matched_by_column_names(tmp_path):
    one = classifier()
    first = one.evaluate(DataFile(written(tmp_path, CLEAN), target="kind"))
    reversed_columns = each_line(CLEAN, lambda n, line: ",".join(line.split(",")[::-1]))
    assert one.evaluate(DataFile(written(tmp_path, reversed_columns), target="kind")) == first
    with pytest.raises(ort_ops.Error, match="but training began with 'width', 'mass', 'age'"):
        one.evaluate(DataFile(written(tmp_path, CLEAN.replace("age", "id")), target="kind"))


def test_columns_can_be_several_targets_weights_or_left_out(tmp_path):
    one = trainer(linear(inputs=1, outputs=2), loss=ort_ops.losses.MSE(sample_weight=True))
    file = DataFile(
        written(tmp_path, CLEAN), target={"target": ["mass", "width"], "sample_weight": "age"}, ignore="kind"
    )
    with pytest.raises(ort_ops.Error, match="no column left"):
        one.evaluate(file)
    written(tmp_path, each_line(CLEAN, lambda n, line: f"{n or 'x'},{line}"))
    assert one.evaluate(file) == one.evaluate(
        {"x": np.arange(1, 5)[:, None], "target": X[:, 1::-1], "sample_weight": X[:, 2]}
    )


def test_npz_and_parquet_give_the_same_weights(tmp_path, expected):
    np.savez(tmp_path / "plain.npz", x=X, target=np.array([0, 1, 2, 0], np.int32))
    np.savez_compressed(tmp_path / "named.npz", x=np.asfortranarray(X), kind=KINDS, notes=["ignored"])
    columns = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2].astype(np.int32), "Target": pa.array(KINDS).dictionary_encode()}
    pq.write_table(
        pa.table({**columns, "__index_level_0__": [9, 8, 7, 6]}), tmp_path / "columns.parquet", row_group_size=3
    )
    pq.write_table(pa.table({"features": X.tolist(), "target": KINDS}), tmp_path / "lists.parquet")
    named = DataFile(tmp_path / "named.npz", target="kind", ignore="notes")
    for data in (tmp_path / "plain.npz", named, str(tmp_path / "columns.parquet"), tmp_path / "lists.parquet"):
        assert_same_bits(weights_after(data), expected)


def test_parquet_columns_feed_the_inputs_of_their_names(tmp_path):
    g = ort_ops.Builder()
    image, ids = g.input("image", "float32", ["n", 2, 2]), g.input("ids", "int64", ["n", "t"])
    model = g.model(y=image.sum((1, 2)) * g.weight("w", [1.0]) + g.weight("table", normal(4))[ids].sum(1))
    arrays = {"ids": np.array([[0, 1], [3, 2]]), "target": normal(2), "image": normal(2, 2, 2)}
    pq.write_table(
        pa.table({"text": ["a", "b"], **{k: v.tolist() for k, v in arrays.items()}}), tmp_path / "data.parquet"
    )
    one = trainer(model, loss="mse")
    assert one.evaluate(tmp_path / "data.parquet") == one.evaluate(arrays)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1.0, 2, 3], [1, None, 3]], "no value in column 'x' at row 1"),
        ([[1.0, 2, 3], [1, np.nan, 3]], "nan in column 'x' at row 1"),
        ([[1.0, 2, 3], [1]], "different lengths"),
        (["a", "b"], "string in column 'x', but needs numbers"),
    ],
)
def test_bad_parquet_values_are_located(x, message, tmp_path):
    pq.write_table(pa.table({"x": x, "target": [0, 1]}), tmp_path / "data.parquet")
    with pytest.raises(ort_ops.Error, match=message):
        weights_after(tmp_path / "data.parquet")


def test_nothing_is_ever_unpickled(tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return (tmp_path / "mark").touch, ()

    np.savez(tmp_path / "data.npz", x=X, target=np.array([LeavesAMark()] * 4))
    with pytest.raises(ort_ops.Error, match="pickled objects in 'target'"):
        weights_after(tmp_path / "data.npz")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("kind", ["npz", "parquet", "csv"])
def test_a_large_file_streams_and_is_shuffled_as_arrays_are(kind, tmp_path, monkeypatch):
    width, path = 100, tmp_path / f"data.{kind}"
    x = np.random.RandomState(0).randint(0, 9, (10_000 if kind == "csv" else 60_000, width)).astype(np.float64)
    target = x[:, 0]
    if kind == "npz":
        np.savez(path, x=x, target=target)
    elif kind == "parquet":
        pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), width), "target": target}), path)
    else:
        np.savetxt(path, np.c_[x, target], "%d", ",", header=",".join([*map("c{}".format, range(width)), "target"]))
    from_file, from_arrays = (trainer(linear(inputs=width), loss="l1") for _ in range(2))
    monkeypatch.setattr(spool, "LARGEST_IN_MEMORY", 2**19)
    tracemalloc.start()
    try:
        from_file.fit(path, batch_size=500)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    from_arrays.fit((x, target), batch_size=500)
    assert_same_bits(from_file.weights(), from_arrays.weights())
    assert peak < x.nbytes / 2
