"""Any number of processes gives one process's result."""

import ctypes
from functools import partial

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.runtime import backends
from ort_ops.runtime.processes import channels
from tests.distributed import scenarios
from tests.distributed.launch import results
from tests.helpers import assert_same_bits, classification, initializers, load, network, trainer

MODES = (True, "sharded")


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=2e-3, atol=2e-5, err_msg=name)


def assert_like_one_process(found, backend, folder):
    for scenario in scenarios.SAME_RESULT:
        alone = scenario(partial(ort_ops.Trainer, backend=backend, threads=1), folder)
        first = found[0][scenario.__name__, True]
        assert_close(first["state"], alone["state"])
        assert first["losses"] == pytest.approx(alone["losses"], rel=1e-3), scenario
        assert first["history"] == [pytest.approx(row, rel=1e-3) for row in alone["history"]], scenario
        for other in (own[scenario.__name__, mode] for own in found for mode in MODES):
            assert_same_bits(other["state"], first["state"])
            assert other["history"] == first["history"]


def assert_faults_are_shared(found):
    for mode in MODES:
        first = found[0]["bad_batches", mode]
        for name, cause in (("label", "is 7"), ("number", "is nan"), ("shape", "needs")):
            assert cause in first["errors"][name]
        if len(found) > 1:
            assert f"process {len(found) - 1}" in first["errors"]["label"]
        for own in (each["bad_batches", mode] for each in found):
            assert (own["errors"], own["loss"]) == (first["errors"], first["loss"])
            assert_same_bits(own["after"], own["before"])


def assert_mismatches_are_refused(found):
    causes = {"model": "model", "options": "options", "optimiser": "optimiser", "data": "data", "fit": "of fit"}
    for own in found:
        for name, message in own["mismatches", True].items():
            assert causes[name] in message.partition("Processes 0 and 1 differ in their")[2]


def assert_resumes_alone(found, backend, folder):
    whole = trainer(network(), backend, loss="cross_entropy", lr=0.01)
    whole.fit(classification(37), 2, 7, progress=False)
    for mode in MODES:
        resumed = load(folder / str(mode) / "run", backend)
        assert_same_bits(initializers(onnx.load(folder / str(mode) / "model.onnx")), initializers(resumed.export()))
        resumed.fit(classification(37), 1, 7, progress=False)
        assert_close(resumed.state(), whole.state())


@pytest.mark.parametrize("processes", [2, 3])
def test_on_the_cpu(processes, tmp_path):
    found = results(processes, "cpu", tmp_path)
    assert_like_one_process(found, "cpu", tmp_path)
    assert_faults_are_shared(found)
    assert_mismatches_are_refused(found)
    assert_resumes_alone(found, "cpu", tmp_path)
    assert all(own["half_a_run", "sharded"]["held"] < own["half_a_run", True]["held"] for own in found)
    if processes == 2:
        again = results(processes, "cpu", tmp_path / "again")
        for scenario in scenarios.SAME_RESULT:
            assert_same_bits(again[0][scenario.__name__, True]["state"], found[0][scenario.__name__, True]["state"])


@pytest.mark.parametrize("processes", [1, 2])
def test_through_nccl(processes, cuda, tmp_path):
    version = ctypes.c_int()
    channels._nccl().ncclGetVersion(ctypes.byref(version))
    if processes > backends.gpu_count() and version.value < 23000:
        pytest.skip("cuda: before 2.30, NCCL lets no two processes share a GPU")
    found = results(processes, cuda, tmp_path)
    assert_like_one_process(found, cuda, tmp_path)
    assert_faults_are_shared(found)
    assert_resumes_alone(found, cuda, tmp_path)


def test_a_run_begun_alone_says_how_to_go_on_with_several(tmp_path):
    trainer(network(), loss="cross_entropy").save(tmp_path)
    with pytest.raises(ort_ops.Error, match="load_state"):
        ort_ops.Trainer.load(tmp_path, distributed=True)


def test_copies_that_do_not_train_together_are_warned(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.warns(UserWarning, match="one of 4 copies"):
        trainer(network(), loss="cross_entropy")
