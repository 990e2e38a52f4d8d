"""The command under mpiexec, with processes that die, hang or are interrupted."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.distributed.launch import ROOT, command, launch
from tests.helpers import classification, initializers, load, network, trainer

pytestmark = pytest.mark.skipif(not Path("/proc/self/environ").exists(), reason="finds the processes in /proc")


@pytest.fixture
def train(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **classification(40))
    files = (
        tmp_path / "model.onnx",
        tmp_path / "data.npz",
        "-o",
        tmp_path / "out.onnx",
        "--checkpoint",
        tmp_path / "run",
    )
    return (
        "-m",
        "ort_ops",
        "train",
        *files,
        "--loss",
        "cross_entropy",
        "--batch-size",
        "8",
        "--backend",
        "cpu",
        "--distributed",
    )


def descendants(pid):
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in map(int, (task / "children").read_text().split()):
            yield from (child, *descendants(child))


def process_of(launcher, rank):
    mark = f"PMI_RANK={rank}".encode()
    return next(pid for pid in descendants(launcher) if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))


@pytest.mark.parametrize(
    ("first", "then", "fate", "message"),
    [(2, 3, signal.SIGKILL, ""), (3, 2, signal.SIGSTOP, "has waited 8 s"), (2, 1, signal.SIGINT, "Interrupted after")],
    ids=["dies", "hangs", "is interrupted"],
)
def test_the_job_ends_and_resumes_on_other_processes(first, then, fate, message, train, tmp_path):
    arguments = command(first, *train, "--epochs", "100000", "--checkpoint-every", "2", "--quiet")
    environment = os.environ | {"ORT_OPS_TIMEOUT": "8"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments, cwd=ROOT, env=environment, text=True, **streams) as job:
        try:
            while not (tmp_path / "run" / "checkpoint.json").exists():
                assert job.poll() is None, job.stdout.read()
                time.sleep(0.01)
            os.kill(process_of(job.pid, first - 1), fate)
            assert message in job.communicate(timeout=120)[0]
        finally:
            job.terminate()
    assert job.returncode != 0
    epochs = len(load(tmp_path / "run").history) + 2

    ended = launch(then, *train, "--epochs", epochs, "--resume")

    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("Wrote") == ended.stderr.count(f"epoch {epochs}/") == 1
    alone = trainer(network(), "cpu", loss="cross_entropy")
    alone.fit(tmp_path / "data.npz", epochs, 8, progress=False)
    for name, array in alone.weights().items():
        np.testing.assert_allclose(initializers(onnx.load(tmp_path / "out.onnx"))[name], array, atol=1e-4)


def test_an_error_that_all_have_is_printed_once(train, tmp_path):
    np.savez(tmp_path / "data.npz", x=classification(40)["x"], target=np.arange(40) // 39 * 9)
    ended = launch(2, *train)
    assert ended.returncode == 1
    assert ended.stderr.count("error:") == ended.stderr.count("is 9") == 1
    assert not (tmp_path / "out.onnx").exists()


def test_an_exception_on_one_process_ends_the_others():
    program = """
import ort_ops
from tests.helpers import linear, regression
trainer = ort_ops.Trainer(linear(), "cpu", loss="mse", distributed=True)
assert trainer.rank == 0, "a bug of the user's"
trainer.step(regression())"""
    ended = launch(2, "-c", program)
    assert ended.returncode != 0
    assert "a bug of the user's" in ended.stderr
