"""Starts several processes."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def command(processes, *arguments):
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return [launcher, "-n", str(processes), sys.executable, *map(str, arguments)]


def launch(processes, *arguments, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True, "timeout": 240}
    return subprocess.run(command(processes, *arguments), stdin=subprocess.DEVNULL, **options)


def results(processes, backend, folder):
    """What each scenario gave on each process."""
    ended = launch(processes, "-m", "tests.distributed.scenarios", backend, folder, NCCL_MULTI_RANK_GPU_ENABLE="1")
    assert ended.returncode == 0, ended.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(processes)]
