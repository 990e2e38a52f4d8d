"""Models with carried state, against truncated backpropagation through time in PyTorch."""

import numpy as np
import pytest

import ort_ops
from tests.helpers import assert_same_bits, initializers, load, normal, plain_session, trainer

CARRY, LENGTHS = {"state": "next"}, (7, 2, 5, 9)
RECORDINGS = [normal(length, 3, seed=length) for length in LENGTHS]
DATA = {"x": RECORDINGS, "target": [np.cumsum(each[:, :1], 0) / 3 for each in RECORDINGS]}


def cell(rows="n"):
    """Its state has the batch on the second axis."""
    g = ort_ops.Builder()
    x, state = g.input("x", "float32", [rows, 3]), g.input("state", "float32", [1, rows, 4])
    h = g.Tanh(g.Relu(x @ g.weight("a", normal(3, 4))) + state[0] @ g.weight("b", normal(4, 4, seed=1) / 2))
    return g.model(y=h @ g.weight("c", normal(4, 1, seed=2)), next=h[None])


def streamed(model, recording):
    session, state, found = plain_session(model), np.zeros((1, 1, 4), np.float32), []
    for chunk in recording:
        y, state = session.run(None, {"x": chunk[None], "state": state})
        found.append(y[0])
    return np.array(found)


@pytest.mark.parametrize("rows", ["n", 1])
@pytest.mark.parametrize("window", [1, 4, 9])
def test_it_follows_pytorch(window, rows, device_backend):
    torch = pytest.importorskip("torch")
    w = {name: torch.tensor(initializers(cell())[name], requires_grad=True) for name in "abc"}
    optimiser, states = torch.optim.SGD(w.values(), 0.1), [torch.zeros(4) for _ in LENGTHS]
    for first in range(0, max(LENGTHS), window):
        errors = []
        for row, (x, target) in enumerate(zip(*DATA.values(), strict=True)):
            h = states[row].detach()
            for time in range(first, min(first + window, len(x))):
                h = torch.tanh(torch.relu(torch.tensor(x[time]) @ w["a"]) + h @ w["b"])
                errors.append((h @ w["c"] - torch.tensor(target[time])) ** 2)
            states[row] = h
        optimiser.zero_grad()
        torch.cat(errors).mean().backward()
        optimiser.step()

    one = trainer(cell(rows), device_backend, loss="mse", optimizer="sgd", lr=0.1, carry=CARRY, window=window)
    one.step(DATA)

    assert one.steps == -(-max(LENGTHS) // window)
    for name, found in one.weights().items():
        np.testing.assert_allclose(found, w[name].detach(), atol=2e-5)


@pytest.mark.parametrize("rows", ["n", 1])
def test_scores_and_predictions_are_those_of_the_export_chunk_by_chunk(rows):
    one = trainer(cell(rows), loss="mse", carry=CARRY, window=4, lr=0.01)
    one.fit(DATA, 3, 3, validation=DATA, metrics="mae", progress=False)
    exported = one.export()
    assert exported.graph.input == cell(rows).graph.input
    expected = [streamed(exported, each) for each in RECORDINGS]
    for found, wanted in zip(one.predict({"x": RECORDINGS}, 3)["y"], expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    errors = np.concatenate(expected) - np.concatenate(DATA["target"])
    assert one.history[-1]["val_loss"] == pytest.approx((errors**2).mean(), rel=1e-4)
    assert one.history[-1]["val_mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)


def test_recordings_of_one_length_may_be_one_array():
    x, target = normal(3, 6, 3), normal(3, 6, 1)
    first, second = (trainer(cell(), loss="mse", carry=CARRY, window=4) for _ in range(2))
    first.fit((x, target), batch_size=2, progress=False)
    second.fit({"x": list(x), "target": list(target)}, batch_size=2, progress=False)
    assert_same_bits(first.weights(), second.weights())


def test_a_run_resumes_to_the_same_bits(tmp_path):
    whole = trainer(
        cell(),
        loss="mse",
        carry=CARRY,
        window=3,
        optimizer=ort_ops.optim.chain(ort_ops.optim.Adam(), ort_ops.optim.Warmup(4)),
    )
    whole.fit(DATA, 1, 2, checkpoint=tmp_path, progress=False)
    resumed = load(tmp_path)
    for each in (whole, resumed):
        each.fit(DATA, 2, 2, progress=False)
    assert_same_bits(resumed.state(), whole.state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"carry": {"stat": "next"}}, "Did you mean 'state'"),
        ({"carry": {"state": "y"}}, "one type and shape"),
        ({"carry": CARRY, "window": 0}, "window"),
        ({"window": 4}, "carry"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ort_ops.Error, match=message):
        trainer(cell(), loss="mse", **options)
