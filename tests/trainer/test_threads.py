import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ort_ops
from tests.helpers import assert_same_bits, linear, regression, trainer


def test_threads_take_turns(device_backend):
    """Every step has the same batch, so any order gives the same weights."""
    batch, model = regression(rows=512, inputs=256), linear(inputs=256)
    alone, shared = (trainer(model, device_backend, loss="mse") for _ in range(2))
    expected = [float(alone.step(batch)) for _ in range(400)]

    def work(number):
        if number % 50 == 0:
            shared.evaluate(batch, 512)
        return float(shared.step(batch))

    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(work, range(400)))
    assert (shared.steps, sorted(losses)) == (400, sorted(expected))
    assert_same_bits(shared.weights(), alone.weights())


def test_during_fit_other_threads_may_look_but_not_train():
    one, is_inside, may_go_on = trainer(linear(), loss="mse"), threading.Event(), threading.Event()

    def batches():
        yield regression()
        is_inside.set()
        may_go_on.wait()

    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(one.fit, batches())
        try:
            assert is_inside.wait(60)
            assert (one.steps, set(one.weights())) == (1, {"w", "b"})
            for train in (one.step, one.fit):
                with pytest.raises(ort_ops.Error, match="Another thread is in this Trainer's fit"):
                    train(regression())
        finally:
            may_go_on.set()
        fitting.result()
    one.step(regression())
