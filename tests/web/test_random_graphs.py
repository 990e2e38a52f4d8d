"""The web step of random graphs against float64."""

import warnings

import numpy as np
import onnxruntime as ort
import pytest

import ort_ops
from tests.support import ROTATION
from tests.web.plain_loop import PlainLoop

pytest.importorskip("torch")

from tests.random_graphs import comparison
from tests.random_graphs.cases import draw

CHECKED, COUNT = 1500, 50
MOST_ELEMENTS = 20_000  # longer float32 sums drift by more than is allowed here
FIRST = ROTATION % (CHECKED // COUNT) * COUNT


def in_python(file, batch):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    loop = PlainLoop(file, options)
    loss = loop.step(batch)
    assert not loop.status.any()
    return loss, loop.state


def faults_of(seed, take_step=in_python):
    case = draw(seed)
    case.precision = "float32"
    with warnings.catch_warnings(action="ignore"), comparison.taking_logits():
        file = ort_ops.training_model(case.model, runtime="web", **comparison.options_of(case))
    loss, state = take_step(file, case.batch)
    changes = {
        leaf.name: leaf.stored.astype(np.float32) - state.get(f"weight/{leaf.name}", leaf.stored.astype(np.float32))
        for leaf in case.trained
    }
    found = {"loss": np.array(loss)} | {name: change / comparison.RATE for name, change in changes.items()}
    return comparison.faults_of(case, {"web": found}, "float16" if case.draft.dtype == np.float16 else "float32")[0]


def is_small(seed):
    return all(each.value.numel() <= MOST_ELEMENTS for node in draw(seed).draft.nodes for each in node.outputs)


def test_steps_agree_with_float64():
    seeds = list(filter(is_small, range(FIRST, FIRST + COUNT)))
    assert len(seeds) > COUNT / 2
    for seed in seeds:
        assert not faults_of(seed), f"{seed}: {draw(seed)}"
