"""No row or value of a data file is dropped, added or misread without a word."""

import io
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ort_ops
from ort_ops import DataFile
from ort_ops.cli import main
from ort_ops.data import data_file
from tests.helpers import linear, trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = [[1.5, 2, 3], [4, 5.5, 6], [7, 8, 9.5], [2, 1, 7], [3, 9, 1], [8, 6, 2]]


@pytest.fixture(scope="module")
def one():
    return trainer(linear(inputs=2), loss="mse")


@pytest.fixture
def read(one, tmp_path):
    """The rows that training would get from a file with these contents."""

    def rows(contents, using=one, **keywords):
        (path := tmp_path / "data").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        arrays, _ = data_file.read(DataFile(path, **keywords), using._stepper.inputs, None, None)
        return np.column_stack([arrays[name] for name in using._stepper.inputs.ports]).tolist()

    return rows


def noted(notes, position=0, delimiter=","):
    """ROWS with a column `note`."""
    rows = zip([["a", "b", "target"], *ROWS], ["note", *notes], strict=True)
    return "".join(delimiter.join(map(str, [*row[:position], note, *row[position:]])) + "\n" for row, note in rows)


PLAIN, NOTED = "a,b,target\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS), noted("uvwxyz")


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("notes", ['u"wx"z', 'u""xyz', ["u", '"big', "w", '5"', "y", "z"]], ids=str)
def test_stray_quotes_do_not_swallow_rows(read, notes, position, delimiter):
    with pytest.raises(ort_ops.Error, match=r"quote on line 3 that joins the rows up to line \d.*ditto"):
        read(noted(notes, position, delimiter), ignore="note")


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize(
    "cell", ['"12 Main St\nLeeds"', '"Flat 2, 12, Main St\r\nLeeds, LS1, 4, UK\n"', '"\n\n# 5"', '""""', '5" pipe']
)
def test_real_quoted_cells_are_read(read, cell, position):
    assert read(noted(["u", cell, "w", cell, cell, "z"], position), ignore="note") == ROWS


def test_a_quote_in_a_comment_does_not_swallow_rows(read):
    with pytest.raises(ort_ops.Error, match="quote on line 3"):
        read(PLAIN.replace("4,5.5", '# from here,"new\n4,5.5').replace("2,1,7", '# to here"\n2,1,7'))


@pytest.mark.parametrize("delimiter", ["\t", " ", "|", ";"])
def test_a_point_before_three_digits_needs_proof(read, delimiter):
    text = "a b target\n250.000 3 1.500\n12.000 4 7\n".replace(" ", delimiter)
    with pytest.raises(ort_ops.Error, match=r"'250\.000' on line 2.*--decimal"):
        read(text)
    assert read(text, decimal=",") == [[250_000, 3, 1500], [12_000, 4, 7]]
    assert read(text, decimal=".") == [[250, 3, 1.5], [12, 4, 7]]
    for proof in ("0.125", "1234.500", "2.5"):
        found = read(text + delimiter.join(["1.000", "2.000", "3.000\n"]) * 200 + delimiter.join(["1", "1", proof]))
        assert (found[0], found[-1]) == ([250, 3, 1.5], [1, 1, float(proof)])


def test_what_else_shows_the_decimal_mark(read):
    assert read("a,b,target\n250.000,3,1.500\n") == [[250, 3, 1.5]]
    assert read("t\ta\tb\ttarget\n0.000\t250.000\t3\t1.500\n", ignore="t") == [[250, 3, 1.5]]
    with pytest.raises(ort_ops.Error, match="--decimal"):
        read("t\ta\tb\ttarget\n1.2\t250.000\t3\t1\n0,5\t250.000\t3\t1\n", ignore="t")


def test_what_numpy_writes_by_default(read):
    np.savetxt(text := io.StringIO(), ROWS, header="a b target")
    assert read(text.getvalue()) == ROWS


@pytest.mark.parametrize("row", [0, 2, 5])
@pytest.mark.parametrize("start", ["#w", "# w", "#12", " #ff0000"])
def test_a_row_that_may_be_commented_out_is_settled_by_the_user(read, start, row):
    text = noted([start if index == row else "u" for index in range(6)])
    with pytest.raises(ort_ops.Error, match=f"start of line {row + 2}, .*--comments"):
        read(text, ignore="note")
    assert read(text, ignore="note", comments=False) == ROWS
    assert read(text, ignore="note", comments=True) == ROWS[:row] + ROWS[row + 1 :]


def test_the_command_line_settles_it_too(tmp_path, capsys):
    (tmp_path / "data.csv").write_text(noted("uv#xyz"))
    (tmp_path / "model.onnx").write_bytes(linear(inputs=2).SerializeToString())
    command = f"train {tmp_path}/model.onnx {tmp_path}/data.csv -o {tmp_path}/out.onnx --loss mse --batch-size 1"
    for flag, steps in (("--comments", 5), ("--no-comments", 6)):
        assert main([*command.split(), flag, "--backend", "standard", "--ignore", "note"]) == 0
        assert f"after {steps} steps" in capsys.readouterr().out


def test_a_column_that_always_starts_with_a_hash_is_data(read):
    colours = noted(f"#ff000{index}" for index in range(6))
    assert read(colours + "# checked\n", ignore="note") == ROWS
    assert read(noted(["u", '"#12"', *"wxyz"]), ignore="note") == ROWS
    with pytest.raises(ort_ops.Error, match="start of line 4"):
        read(colours.replace("#ff0002", "##ff0002"), ignore="note")
    for short in ("#ff0007,1,2\n", "#ff0007\n"):
        with pytest.raises(ort_ops.Error, match=r"cells? on line 8"):
            read(colours + short, ignore="note")


@pytest.mark.parametrize(
    "comment", ["# checked", "#checked", "# one, two, three", "# checked,,", '"# so, there"', '""']
)
def test_comments_without_numbers_need_no_word(read, comment):
    assert read(PLAIN.replace("7,8", f"{comment}\n7,8")) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "#1,2,3\n", "without line 8, which starts with #"),
        (PLAIN + "#12,2\n", "without line 8, which starts with #"),
        ("9,9,9\n" + PLAIN, "without line 1, which looks like data but is above the header"),
    ],
)
def test_lines_that_are_left_out_but_may_be_data_are_named(read, text, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert read(text) == ROWS
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        (PLAIN + "#N/A,#N/A,#N/A\n", {}, "'#N/A' in column 'target' on line 8"),
        ("0,1,2\n5,5,5\n0,1,2\n", {"target": "2"}, "header's numbers again on line 3"),
        (NOTED + "Total,25.5,31.5,28.5\n", {"ignore": "note"}, "totals of its columns on line 8"),
        ("a  b  target  note\n1  2  3       4\n1     3       4 \n", {"ignore": "note"}, "3 cells on line 3"),
    ],
)
def test_rows_that_are_not_what_they_seem_are_refused(read, text, keywords, message):
    with pytest.raises(ort_ops.Error, match=message):
        read(text, **keywords)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("Summe,25.5,31.5,28.5", "the sum of the rows above"),
        ("Subtotal,1,2,3", "says 'subtotal'"),
        ("Mean,4,5,5", "says 'mean'"),
    ],
)
def test_a_row_that_may_sum_up_others_is_named(read, last, message):
    with pytest.warns(UserWarning, match=f"with line 8, .*{message}"):
        assert len(read(NOTED + last, ignore="note")) == 7


def test_a_grade_called_average_is_no_summary(read):
    assert read(noted(["poor", "average", "good"] * 2), ignore="note") == ROWS


def test_a_first_row_taken_for_a_header_is_named(read):
    with pytest.warns(UserWarning, match="only numbers on line 1"):
        read("5,7,2\n1,1,1\n", target="2")


def test_a_single_column(read):
    g = ort_ops.Builder()
    own_loss = trainer(g.model(loss=(g.input("x", "float32", ["n", 1]) * g.weight("w", [2.0])).mean()), loss=None)
    assert read("x\n1\n2\n\n\n", own_loss) == [[1], [2]]
    with pytest.warns(UserWarning, match="blank line 3, which may be a missing value"):
        assert read("x\n1\n\n2\n", own_loss) == [[1], [2]]
    with pytest.raises(ort_ops.Error, match="nothing in column 'x' on line 3"):
        read('x\n1\n""\n', own_loss)
    with pytest.raises(ort_ops.Error, match="--decimal"):
        read("x\n250.000\n", own_loss)


def test_long_integers_are_not_rounded(read):
    g = ort_ops.Builder()
    hashed = g.model(y=g.weight("table", [1.0, 2.0])[g.Mod(g.input("id", "int64", ["n"]), 2)])
    with pytest.raises(ort_ops.Error, match="last digits would be lost"):
        read(f"id,target\n{2**53 + 1},1\n", trainer(hashed, loss="mse"))


ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("rows_before", "end"), [(0, ""), (0, "\x1a"), (50_000, "")])
def test_one_accent_anywhere_tells_the_encoding(encoding, rows_before, end, tmp_path):
    text = "a,target\n" + "1,tea\n" * (rows_before + 1) + "2,café\n" + end
    (tmp_path / "data.csv").write_bytes(text.encode(encoding))
    classifier = trainer(linear(inputs=1, outputs=2), loss="cross_entropy")
    classifier.evaluate(tmp_path / "data.csv", 10_000)
    assert classifier.labels == ["café", "tea"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_characters_at_the_edges_of_what_is_sampled(read, encoding):
    classifier = trainer(linear(inputs=1, outputs=2), loss="cross_entropy")
    for shift in range(6):
        if encoding == "cp1252":
            label, rest = "a" * (8192 - 9 - shift) + "é", "1,b\n" * 3000
        else:
            label = "a" * shift + "猫\U0001f600" * 50
            rest = f"1,{label}\n" * 1000
        assert read(f"a,target\n1,{label}\n{rest}".encode(encoding), classifier)[0] == [1, label]


def test_stray_bytes_matter_only_in_cells_that_are_used(read):
    mixed = ("note,a,b,target\n" + "é,1,2,3\n" * 50_000).encode() + "é,4,5,6\n".encode("cp1252")
    assert read(mixed, ignore="note")[-1] == [4, 5, 6]
    with pytest.raises(ort_ops.Error, match="bytes that are not text on line 50002"):
        read(mixed, trainer(linear(outputs=3), loss="cross_entropy"), target="note")


def as_npz(rows):
    np.savez(file := io.BytesIO(), x=np.array(rows)[:, :2], target=np.array(rows)[:, 2])
    return file.getvalue()


def as_parquet(rows, **keywords):
    pq.write_table(pa.table(list(np.array(rows).T), ["a", "b", "target"]), file := io.BytesIO(), **keywords)
    return file.getvalue()


@pytest.mark.parametrize("write", [as_npz, as_parquet])
def test_binary_files_that_were_joined_are_refused(read, write):
    assert read(write(ROWS)) == ROWS
    with pytest.raises(ort_ops.Error, match="files, one after the other"):
        read(write(ROWS[:3]) + write(ROWS[3:]))


def test_a_changed_value_is_caught_by_the_checksums(read):
    parquet = as_parquet(ROWS, compression="none", write_page_checksum=True, write_statistics=False)
    for whole in (parquet, as_npz(ROWS + [[0, 0, 0]] * 5000)):
        with pytest.raises(ort_ops.Error, match="CRC"):
            read(whole.replace(np.float64(5.5).tobytes(), np.float64(6.5).tobytes()))


@pytest.mark.parametrize(("members", "message"), [(2, "two arrays named 'x.npy'"), (1, "'x' declares the shape")])
def test_an_npz_that_was_appended_to_is_refused(read, members, message):
    first, file = zipfile.ZipFile(io.BytesIO(as_npz(ROWS))), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w") as both:
        for name in first.namelist() * members:
            both.writestr(name, first.read(name) * (2 // members))
    with pytest.raises(ort_ops.Error, match=message):
        read(file.getvalue())


def test_masked_values_are_not_uncovered(one):
    with pytest.raises(ort_ops.Error, match=r"target\[1\] is masked"):
        one.evaluate((np.ones((2, 2)), np.ma.masked_equal([1, -999], -999)))
