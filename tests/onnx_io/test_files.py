"""Models as people really have them on disk."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest

import ort_ops
from ort_ops.cli import main
from tests.helpers import linear
from tests.support import run

WEIGHT = np.arange(4096, dtype=np.float32).reshape(64, 64)
FEEDS = {"x": np.ones((1, 64), np.float32)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def path(tmp_path):
    """A model whose weights, a small shape constant too, are in a data file."""
    g = ort_ops.Builder()
    shape = g.add_initializer("shape", onnx_ir.tensor(np.array([-1, 64])))
    model = g.model(y=g.Reshape(g.input("x", "float32", ["n", 64]), shape) @ g.weight("w", WEIGHT))
    (tmp_path / "in").mkdir()
    onnx.save(model, tmp_path / "in/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return tmp_path / "in/model.onnx"


def assert_right(model, backend="standard"):
    found = run(model, FEEDS, backend)
    assert found["y"].tolist() == [WEIGHT.sum(0).tolist()]
    assert found["x_grad"].tolist() == [WEIGHT.sum(1).tolist()]


def test_external_weights_from_any_working_directory(path, tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    assert ort_ops.grad("in/model.onnx", wrt=["x", "w"], path="out.onnx") is None
    whole = ort_ops.grad("in/model.onnx", wrt="x")
    (path.parent / "weights").unlink()
    monkeypatch.chdir(path.parent)
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert_right(tmp_path / "out.onnx", backend)
    assert_right(whole.SerializeToString(), backend)


def test_writing_over_the_source_on_request_loses_nothing(path):
    ort_ops.lower(path, path=path, overwrite=True)
    ort_ops.fuse(path, path=path, overwrite=True)
    assert main(["lower", str(path), "-o", str(path), "--overwrite"]) == 0
    assert main(["fuse", str(path), "-o", str(path), "--overwrite"]) == 0
    assert main(["grad", str(path), "-o", str(path), "--overwrite", "--wrt", "w"]) == 0
    ort_ops.grad(path, wrt="x", path=path, overwrite=True)
    assert_right(path)


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def linked(path, link, target):
    link(made := path.with_name("other.onnx"), target)
    return made


OTHER_NAMES = {
    "itself": lambda path: path,
    "relative": lambda path: f"../in/./{path.name}",
    "symbolic link": lambda path: linked(path, Path.symlink_to, path),
    "hard link": lambda path: linked(path, Path.hardlink_to, path),
    "linked folder": lambda path: linked(path, Path.symlink_to, path.parent) / path.name,
    "its data file": lambda path: path.with_name("weights"),
}


@pytest.mark.parametrize("name", OTHER_NAMES)
@pytest.mark.parametrize("use", [ort_ops.grad, ort_ops.lower, ort_ops.fuse])
def test_the_source_is_not_overwritten_unasked(path, name, use, monkeypatch):
    monkeypatch.chdir(path.parent)
    destination, before = OTHER_NAMES[name](path), contents(path.parent)
    with pytest.raises(ort_ops.Error, match="would overwrite"):
        use(path, path=destination)
    assert contents(path.parent) == before


def test_a_data_file_of_small_tensors_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := linear(), "model.onnx", save_as_external_data=True, location="out.onnx.data", size_threshold=0)
    Path("model.onnx").unlink()
    with pytest.raises(ort_ops.Error, match=r"would overwrite the input .*out\.onnx\.data"):
        ort_ops.grad(model, path="out.onnx")


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_models_weights_are_never_overwritten(path, tmp_path, overwrite):
    out = tmp_path / "out.onnx"
    ort_ops.grad(path, wrt="x", path=out)
    (tmp_path / "latest.onnx").symlink_to(out)
    ort_ops.grad(path, wrt="x", path=out)  # an earlier result may go, with its own data file
    kept, before = out.rename(tmp_path / "kept.onnx"), contents(tmp_path)
    for destination in (out, tmp_path / "out.onnx.data"):
        with pytest.raises(ort_ops.Error, match=r"holds the weights of .*kept\.onnx"):
            ort_ops.lower(path, path=destination, overwrite=overwrite)
    assert contents(tmp_path) == before
    assert_right(kept)


def test_links_into_a_store_of_blobs_are_refused_with_the_remedy(path, tmp_path):
    (tmp_path / "blobs").mkdir()
    (path.parent / "weights").symlink_to((path.parent / "weights").rename(tmp_path / "blobs/1f"))
    with pytest.raises(ort_ops.Error, match=r"a link to .*1f.*Download the model into a folder.*local_dir"):
        ort_ops.session(path)


def test_a_download_cache_of_links(path, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to((path.parent / name).rename(path.parent / f"blob-{name}"))
    assert_right(ort_ops.grad(tmp_path / "snapshot/model.onnx", wrt="x"))
    assert run(tmp_path / "snapshot/model.onnx", FEEDS)["y"].tolist() == [WEIGHT.sum(0).tolist()]


def point_outside(path):
    (path.parent / "weights").rename(path.parent.parent / "weights")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../weights"
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "Cannot read the model .*No such file"),
        (lambda path: path.write_bytes(b""), "empty or truncated"),
        (lambda path: path.write_bytes(b"<!DOCTYPE html><html>"), "truncated, or not an ONNX model"),
        (lambda path: path.write_bytes(LFS), "Git LFS pointer.*git lfs pull"),
        (lambda path: (path.parent / "weights").unlink(), "data file .*weights', which is missing"),
        (lambda path: (path.parent / "weights").write_bytes(bytes(100)), "data file .* is truncated"),
        (lambda path: (path.parent / "weights").write_bytes(LFS), "data file .* Git LFS pointer"),
        (point_outside, "outside its own folder"),
    ],
)
@pytest.mark.parametrize("use", [ort_ops.grad, ort_ops.lower, ort_ops.session])
def test_damaged_files_are_named(path, damage, message, use):
    damage(path)
    with pytest.raises(ort_ops.Error, match=message):
        use(path)


def test_a_file_cut_anywhere_is_called_truncated(path):
    data = path.read_bytes()
    for length in range(len(data)):
        with pytest.raises(ort_ops.Error, match="truncated"):
            ort_ops.grad(data[:length])


def test_bytes_cannot_find_their_data_file(path):
    with pytest.raises(ort_ops.Error, match="Pass the model's path"):
        ort_ops.grad(path.read_bytes())


def test_an_unwritable_destination(path):
    with pytest.raises(ort_ops.Error, match=r"Cannot write .*No such file"):
        ort_ops.grad(path, path=path.parent / "missing/out.onnx")


LARGE = """
import resource, sys, numpy, ort_ops
ort_ops.grad(sys.argv[1], wrt="scale", path=sys.argv[2])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
print(*ort_ops.session(sys.argv[2], "standard").run(None, {"i": numpy.array([-1]), "scale": numpy.ones(1, "f")})[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and Linux's units of memory")
def test_beyond_2_gb_without_holding_the_weights(tmp_path):
    count = 600_000_000
    with open(tmp_path / "weights", "wb") as file:
        file.seek(4 * (count - 1))
        file.write(np.float32(7).tobytes())
    text = "g(int64[1] i, float[1] scale) => (float[1] y) { r = Gather(table, i) y = Mul(r, scale) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 11]> {text}')
    table = model.graph.initializer.add(
        name="table", data_type=1, dims=[count], data_location=onnx.TensorProto.EXTERNAL
    )
    table.external_data.add(key="location", value="weights")
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ort_ops.Error, match=r"2\.4 GB.*Pass path="):
        ort_ops.grad(tmp_path / "big.onnx", wrt="scale")
    # Through a shell, because a child of this process would inherit its peak memory.
    command = [
        "sh",
        "-c",
        '"$@"; exit $?',
        "sh",
        sys.executable,
        "-c",
        LARGE,
        tmp_path / "big.onnx",
        tmp_path / "out.onnx",
    ]
    try:
        peak, slope = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()
    finally:
        (tmp_path / "out.onnx.data").unlink(missing_ok=True)
    assert float(slope) == 7
    assert int(peak) < count  # a quarter of the weights
