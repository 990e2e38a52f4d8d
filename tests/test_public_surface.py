"""A program written against release 9c90a09 keeps working. The stored files came from it: never write them again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import ort_ops
from ort_ops import losses, optim
from tests import public_surface
from tests.helpers import linear, regression, trainer

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())
# None means the last axis too, and tells a choice from the default.
RELEASED["ort_ops.losses.CrossEntropy"][-1] = ["axis", "KEYWORD_ONLY", "None"]


def accepts_every_call(old, new):
    positional = [each for each in old if each[1].startswith("POSITIONAL")]
    now = {name: default for name, _, default in new}
    return (
        [each[:2] for each in new[: len(positional)]] == [each[:2] for each in positional]
        and all(name in now and default in (None, now[name]) for name, _, default in old)
        and all(name in [each[0] for each in old] or default or "VAR" in kind for name, kind, default in new)
    )


def test_the_comparison_notices_breaks():
    old = public_surface.parameters(lambda a, b=1, *, c=2: 0)
    assert accepts_every_call(old, public_surface.parameters(lambda a=0, b=1, c=2, d=3: 0))
    for broken in (lambda b, a=1, c=2: 0, lambda a, b=5, c=2: 0, lambda a, b=1: 0, lambda a, b=1, *, c=2, d: 0):
        assert not accepts_every_call(old, public_surface.parameters(broken))


@pytest.mark.parametrize("module", public_surface.MODULES)
def test_names_and_signatures(module):
    if module == "ort_ops.torch":
        pytest.importorskip("torch")
    now = public_surface.names(module)
    owners = {
        name: max((m for m in public_surface.MODULES if name.startswith(f"{m}.")), key=len, default="")
        for name in RELEASED
    }
    released = {name: each for name, each in RELEASED.items() if owners[name] == module}
    assert released
    assert released.keys() - now.keys() == set()
    assert [name for name, old in released.items() if old is not None and not accepts_every_call(old, now[name])] == []


def test_flags():
    now, released = public_surface.flags(), {name: each for name, each in RELEASED.items() if " " in name}
    assert released.keys() - now.keys() == set()
    for name, (count, choices, _) in released.items():
        assert now[name][0] == count, name
        assert not now[name][1] or (choices and set(choices) <= set(now[name][1])), name
    commands = {name.split()[0] for name in released}
    required = [name for name, each in now.items() if each[2] and name.split()[0] in commands]
    assert [name for name in required if not released.get(name, [0, 0, False])[2]] == []


def test_pickled_options_and_results_open():
    stored = pickle.loads(Path(__file__).with_name("released_objects.pickle").read_bytes())
    optimizer = optim.chain(
        optim.Accumulate(2), optim.ClipByGlobalNorm(1.0), optim.AdamW(0.1), optim.Cosine(9, warmup=1)
    )
    histories = [
        trainer(linear(), **options).fit(regression(), 2, 5, progress=False)
        for options in (stored["options"], {"loss": losses.MSE() + 0.5 * losses.L1(), "optimizer": optimizer})
    ]
    assert histories[0]["loss"] == histories[1]["loss"]
    np.testing.assert_allclose(stored["history"]["loss"], histories[0]["loss"], rtol=1e-5)
    assert stored["lora"] == ort_ops.LoRA(["w"], rank=2)
    assert stored["ragged"].to_lists() == [[1, 2], [3]]
    assert isinstance(stored["error"], ort_ops.Error)
    assert float(stored["step_loss"]) > 0
