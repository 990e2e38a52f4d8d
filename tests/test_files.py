"""Models as people really have them on disk."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ort_ops
from tests.support import run

WEIGHT = np.arange(4096, dtype=np.float32).reshape(64, 64)
FEEDS = {"x": np.ones((1, 64), np.float32)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def path(tmp_path):
    """A model whose weights, a small shape constant too, are in a data file."""
    g = ort_ops.Builder()
    shape = g.add_initializer("shape", ir.tensor(np.array([-1, 64])))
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


def test_writing_over_the_source_loses_nothing(path):
    ort_ops.lower(path, path=path)
    ort_ops.grad(path, wrt="x", path=path)
    assert_right(path)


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
        peak, slope = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).split()
    finally:
        (tmp_path / "out.onnx.data").unlink(missing_ok=True)
    assert float(slope) == 7
    assert int(peak) < count  # a quarter of the weights
