"""Compiling generated kernels, which needs NVRTC but no GPU, and keeping them on disk."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ort_ops
from ort_ops.regions.cuda.source import generate
from ort_ops.runtime.generated import compiled, disk_cache, nvrtc
from ort_ops.runtime.generated.disk_cache import DiskCache
from tests.regions.harness import Fused
from tests.regions.test_kernels import CASES, model_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_OPS_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_a_damaged_or_misplaced_entry_is_a_miss(folder):
    cache = DiskCache()
    cache.write("a", b"machine code")
    assert DiskCache().read("a") == b"machine code" and folder.stat().st_mode & 0o777 == 0o700
    whole = (folder / "a.cubin").read_bytes()
    (folder / "b.cubin").write_bytes(whole)
    assert cache.read("b") is None
    for damaged in (b"", whole[:-1], whole[:-1] + b"!", whole[:20]):
        (folder / "a.cubin").write_bytes(damaged)
        assert cache.read("a") is None


def test_a_folder_that_others_can_write_to_or_that_cannot_be_made_is_not_used(folder, monkeypatch):
    DiskCache().write("a", b"machine code")
    folder.chmod(0o777)
    DiskCache().write("b", b"more")
    assert DiskCache().read("a") is None and len(list(folder.iterdir())) == 1
    monkeypatch.setenv("ORT_OPS_CACHE", str(folder / "a.cubin"))
    DiskCache().write("a", b"machine code"), DiskCache().prune()
    assert DiskCache().read("a") is None


def test_the_entries_unused_for_longest_go(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 300)
    cache = DiskCache()
    for age, key in enumerate("abcd"):
        cache.write(key, bytes(100))
        os.utime(folder / f"{key}.cubin", (0, 1000 - age))
    cache.read("d"), cache.prune()
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "d"]


def test_writers_at_once_leave_whole_entries(monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 250_000)

    def work(number):
        cache, key = DiskCache(), str(number % 4)
        cache.write(key, key.encode() * 100_000), cache.prune()
        return cache.read(key) in (None, key.encode() * 100_000)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(200)))


@pytest.mark.parametrize(
    ("name", "dtype", "generation"),
    [("groups", "bfloat16", 75), ("rotary", "float16", 90), ("everything", "float64", 120)],
)
def test_nvrtc_compiles_each_kernel_once(name, dtype, generation, monkeypatch):
    try:
        nvrtc.library()
    except ort_ops.Error as error:
        pytest.skip(str(error))
    declared, _, build = CASES[name]
    fused = Fused(model_of(build, dtype, declared), "emulated")
    fused({"x": np.ones([size if isinstance(size, int) else 3 for size in declared], dtype)})
    sources = {each.source for region in fused.regions for each in generate(region)}
    codes = compiled.machine_code(sources, generation)
    assert all(code.startswith(b"\x7fELF") for code in codes.values()) and codes.keys() == sources
    with pytest.raises(ort_ops.Error, match="could not compile"):
        compiled.machine_code(["no kernel"], generation)
    monkeypatch.setattr(nvrtc, "compile_source", None)
    assert compiled.machine_code(sources, generation) == codes
