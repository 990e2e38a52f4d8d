"""RMSprop, Lion, Muon, Adafactor, rates for groups and the moving average."""

import numpy as np
import pytest

import ort_ops
from ort_ops import optim
from tests.helpers import assert_same_bits, initializers, load, normal, predict, trainer

torch = pytest.importorskip("torch")
START = {"tall": normal(6, 4), "bias": normal(4, seed=1), "wide": normal(4, 5, seed=2)}
BATCHES = [(normal(8, 6, seed=n), normal(8, 5, seed=n + 50)) for n in range(10)]


def network():
    g = ort_ops.Builder()
    w = {name: g.weight(name, array) for name, array in START.items()}
    return g.model(y=g.Tanh(g.input("x", "float32", ["n", 6]) @ w["tall"] + w["bias"]) @ w["wide"])


def in_pytorch(make):
    """The weights after each step."""
    w = {name: torch.tensor(array, requires_grad=True) for name, array in START.items()}
    optimisers, path = make(w), []
    for x, target in BATCHES:
        y = torch.tanh(torch.tensor(x) @ w["tall"] + w["bias"]) @ w["wide"]
        torch.nn.functional.mse_loss(y, torch.tensor(target)).backward()
        for each in optimisers:
            each.step()
            each.zero_grad()
        path.append({name: each.detach().numpy().copy() for name, each in w.items()})
    return path


def lion(w):
    return [pytest.importorskip("lion_pytorch").Lion(w.values(), 0.01, weight_decay=0.1)]


def muon(w):
    matrices = torch.optim.Muon([w["tall"], w["wide"]], 0.02, 0.1, adjust_lr_fn="match_rms_adamw")
    return [matrices, torch.optim.AdamW([w["bias"]], 0.02, weight_decay=0.1)]


def grouped(w):
    groups = [{"params": [w["wide"]], "lr": 0.1}, {"params": [w["tall"]], "lr": 0.001}, {"params": [w["bias"]]}]
    return [torch.optim.AdamW(groups, 0.01, weight_decay=0.1)]


CASES = {
    "rmsprop": (optim.RMSprop(0.01), lambda w: [torch.optim.RMSprop(w.values(), 0.01)]),
    "rmsprop with momentum": (
        optim.RMSprop(0.01, alpha=0.9, momentum=0.5),
        lambda w: [torch.optim.RMSprop(w.values(), 0.01, 0.9, momentum=0.5)],
    ),
    "lion": (optim.Lion(0.01, weight_decay=0.1), lion),
    "muon": (optim.Muon(0.02, weight_decay=0.1), muon),
    "adafactor": (optim.Adafactor(0.02), lambda w: [torch.optim.Adafactor(w.values(), 0.02)]),
    "groups": (
        optim.chain(optim.AdamW(0.01, weight_decay=0.1), optim.Rates({"wide": 10, "[wt]*": 0.1})),
        grouped,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_ten_steps(name, device_backend):
    one, expected = trainer(network(), device_backend, loss="mse", optimizer=CASES[name][0]), in_pytorch(CASES[name][1])
    for batch in BATCHES:
        one.step(batch)
    for key, found in one.weights().items():
        moved = expected[-1][key] - START[key]
        tolerance = 0.05 if name == "muon" else 1e-3  # PyTorch orthogonalises in bfloat16
        assert np.linalg.norm(found - START[key] - moved) < tolerance * np.linalg.norm(moved), key


def test_the_moving_average_is_what_is_evaluated_and_exported(device_backend, tmp_path):
    path = in_pytorch(lambda w: [torch.optim.SGD(w.values(), 0.1)])
    one = trainer(
        network(), device_backend, loss="mse", optimizer=optim.chain(optim.SGD(0.1), optim.MovingAverage(0.8))
    )
    for batch in BATCHES[:6]:
        one.step(batch)
    one.save(tmp_path)
    resumed = load(tmp_path, device_backend)
    for batch in BATCHES[6:]:
        one.step(batch), resumed.step(batch)
    assert_same_bits(resumed.state(), one.state())
    for name, found in initializers(one.export()).items():
        expected = np.average([each[name] for each in path], 0, 0.8 ** np.arange(10)[::-1])
        np.testing.assert_allclose(found, expected, atol=1e-5)
    x, target = BATCHES[0]
    np.testing.assert_allclose(one.predict({"x": x})["y"], y := predict(one.export(), x=x), atol=1e-5)
    assert one.evaluate((x, target))["loss"] == pytest.approx(np.mean((y - target) ** 2), rel=1e-5)


def test_a_pattern_of_rates_that_matches_nothing_is_refused():
    with pytest.raises(ort_ops.Error, match=r"Rates.*'wdie'.*wide"):
        trainer(network(), loss="mse", optimizer=optim.chain(optim.Adam(), optim.Rates({"wdie": 2})))
