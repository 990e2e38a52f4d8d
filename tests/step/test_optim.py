import math
import warnings

import numpy as np
import pytest

import ort_ops
from ort_ops import optim
from tests.helpers import (
    assert_same_bits,
    bare_weight,
    classification,
    initializers,
    linear,
    load,
    network,
    normal,
    regression,
    trainer,
)

BATCHES = [{"x": normal(8, 3, seed=n), "target": normal(8, 2, seed=n + 50) * 3} for n in range(12)]


def in_pytorch(kind, keywords, clip=None, accumulate=1, factor=lambda update: 1, spare_bias=False):
    torch = pytest.importorskip("torch")
    w, b = (torch.tensor(array, requires_grad=True) for array in initializers(linear(outputs=2)).values())
    groups = [{"params": [w]}, {"params": [b], **({"weight_decay": 0} if spare_bias else {})}]
    optimizer = getattr(torch.optim, kind)(groups, **keywords)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for number, batch in enumerate(BATCHES, 1):
        (((torch.tensor(batch["x"]) @ w + b - torch.tensor(batch["target"])) ** 2).mean() / accumulate).backward()
        if number % accumulate == 0:
            if clip:
                torch.nn.utils.clip_grad_norm_([w, b], clip)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return {"w": w.detach().numpy(), "b": b.detach().numpy()}


def assert_trains_to(expected, optimizer, backend):
    ours = trainer(linear(outputs=2), backend, loss="mse", optimizer=optimizer)
    for batch in BATCHES:
        ours.step(batch)
    for name, array in ours.weights().items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.3}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.05, "weight_decay": 0.5}),
    ],
)
def test_optimisers_match_pytorch(kind, keywords, device_backend):
    optimizer = getattr(optim, kind)(**keywords) if keywords else kind.lower()
    assert_trains_to(in_pytorch(kind, keywords), optimizer, device_backend)


def test_a_whole_chain_matches_pytorch(device_backend):
    def factor(update):
        return update / 2 if update < 2 else (1 + math.cos(math.pi * (update - 2) / 4)) / 2

    keywords = {"lr": 0.1, "weight_decay": 0.5}
    links = (
        optim.Accumulate(2),
        optim.ClipByGlobalNorm(2.5),
        optim.AdamW(**keywords, no_decay="b"),
        optim.Cosine(6, warmup=2),
    )
    assert_trains_to(
        in_pytorch("AdamW", keywords, 2.5, 2, factor, spare_bias=True), optim.chain(*links), device_backend
    )


def sliding(optimizer, **options):
    """A trainer whose gradient is always 1, so that its weight falls by the learning rate."""
    return trainer(bare_weight(np.zeros(1)), loss=None, optimizer=optimizer, **options)


def rates(sliding_trainer, steps):
    positions = [sliding_trainer.weights()["w"][0]]
    for _ in range(steps):
        sliding_trainer.step({"x": [0.0]})
        positions.append(sliding_trainer.weights()["w"][0])
    return -np.diff(positions)


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        (optim.Warmup(4), [0, 0.25, 0.5, 0.75, 1, 1]),
        (optim.Linear(4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (optim.Linear(4, warmup=2, final=0.2), [0, 0.5, 1, 0.6, 0.2, 0.2]),
        (optim.Cosine(3), [1, 0.75, 0.25, 0, 0, 0]),
        (optim.Accumulate(3), [0, 0, 1, 0, 0, 1]),
        (optim.ClipByGlobalNorm(0.5), [0.5] * 6),
        (optim.ClipByGlobalNorm(7), [1] * 6),
    ],
)
def test_each_link_sets_the_size_of_the_update(link, expected):
    np.testing.assert_allclose(rates(sliding(optim.chain(link, "sgd"), lr=1), 6), expected, atol=1e-6)


def test_steps_and_running_statistics_move_while_gradients_accumulate():
    one = trainer(network(), loss="cross_entropy", optimizer=optim.chain(optim.Accumulate(2), "sgd"))
    one.step(classification())
    moved = {name for name, array in one.weights().items() if not np.array_equal(array, initializers(network())[name])}
    assert (one.steps, moved) == (1, {"norm.mean", "norm.var"})


def test_the_learning_rate_changes_without_a_rebuild():
    one = sliding("sgd", lr=0.5)
    first = rates(one, 1)
    one.lr = 0.125
    assert [*first, *rates(one, 2), one.lr] == [0.5, 0.125, 0.125, 0.125]


def test_a_schedule_without_a_length_takes_that_of_fit():
    def fitted(steps):
        optimizer = optim.chain(optim.Accumulate(2), "adam", optim.Cosine(steps))
        one = trainer(linear(), loss="mse", optimizer=optimizer)
        one.fit(regression(rows=20), epochs=4, batch_size=8)
        return one.weights()

    assert_same_bits(fitted(None), fitted(6))
    with pytest.raises(ort_ops.Error, match="schedule has no length"):
        sliding(optim.chain("sgd", optim.Linear())).step({"x": [0.0]})


def test_gradients_too_large_to_square_are_still_clipped():
    one = trainer(
        bare_weight(np.zeros(1, np.float32)),
        loss=lambda y, t: y * t,
        optimizer=optim.chain(optim.ClipByGlobalNorm(1), optim.SGD(1)),
    )
    one.step({"x": [0.0], "target": [1e30]})
    assert one.weights()["w"][0] == pytest.approx(-1)


@pytest.mark.parametrize("optimizer", [optim.SGD(0.01, momentum=0.9), optim.Adam(betas=(0.8, 0.9))])
def test_moments_without_gradients_fade_to_zero(optimizer, device_backend):
    """Rounding would hold them at a subnormal number, which makes every later step on a CPU slow."""
    ours, batch = trainer(linear(), device_backend, loss="mse", optimizer=optimizer), regression()
    ours.step(batch)
    batch["x"][:, 0] = 0
    for _ in range(1000):
        ours.step(batch)
    state = ours._stepper.state
    moments = [state.read(name) for name in state.names if name.startswith("state/") and name.endswith("/w")]
    assert moments and all(moment[0] == 0 and moment[1:].all() for moment in moments)


def test_small_updates_of_float16_weights_add_up(device_backend):
    one = trainer(bare_weight(np.ones(1, np.float16)), device_backend, loss=None, optimizer="sgd", lr=1e-4)
    for _ in range(100):
        one.step({"x": [0.0]})
    assert_same_bits(one.weights(), {"w": np.array([0.99], np.float16)})
    assert_same_bits(initializers(one.export()), one.weights())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.chain(optim.Warmup(3)), "exactly one of SGD"),
        (lambda: optim.chain("sgd", "adam"), "but has 2"),
        (lambda: optim.chain("adam", optim.ClipByGlobalNorm(1)), "put it before Adam"),
        (lambda: optim.chain("adamv"), "Did you mean"),
        (lambda: optim.Adam(lr=-1), "lr is -1"),
        (lambda: optim.Adam(betas=(0.9, 1)), r"betas\[1\] is 1"),
        (lambda: optim.Cosine(5, warmup=5), "includes the warm-up"),
        (lambda: sliding("sgd", lr=math.nan), "lr is nan"),
        (lambda: sliding(optim.AdamW(no_decay="bias")), "`no_decay` has 'bias'"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ort_ops.Error, match=message):
        make()


@pytest.mark.parametrize("kind", [optim.Cosine, optim.Linear])
def test_going_on_after_a_schedule_has_reached_zero_warns(kind, tmp_path):
    one = trainer(linear(), loss="mse", optimizer=optim.chain("adam", kind()))
    with warnings.catch_warnings(action="error"):
        one.fit(regression(), batch_size=8)
    one.save(tmp_path)
    for each in (one, load(tmp_path)):
        with pytest.warns(UserWarning, match="schedule ended after 3 updates, so the rate is now 0.*`steps`"):
            each.fit(regression(), batch_size=8)


def test_the_end_of_a_schedule_is_noticed_at_its_step_and_only_if_the_rate_is_zero():
    ending, lasting = (
        sliding(optim.chain(optim.Accumulate(2), "sgd", optim.Linear(3, final=final))) for final in (0, 0.1)
    )
    with warnings.catch_warnings(action="error"):
        rates(ending, 6)
        rates(lasting, 9)
    with pytest.warns(UserWarning, match="the rate is now 0"):
        rates(ending, 1)
