"""Many threads, many calls, and several back ends in one process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ort_ops
from ort_ops.runtime import backends
from ort_ops.testing.running import quiet_options
from tests.memory import growth
from tests.serving.model import feeds, loss_and_gradient, model

REQUESTS = [feeds(seed) for seed in range(10)]
ANSWERS = [np.hstack(loss_and_gradient(request)) for request in REQUESTS]
BAD = {**REQUESTS[0], "t": REQUESTS[0]["t"][:1], "labels": REQUESTS[0]["labels"][:2]}


def serve(backend):
    options = quiet_options()
    options.intra_op_num_threads = 2
    return ort_ops.session(ort_ops.grad(model()), backend, sess_options=options)


def hammer(sessions, calls):
    """From 16 threads, with every 100th request a bad one. Returns how many were answered rightly and refused."""

    def client(first):
        right = refused = 0
        for index in range(first, calls, 16):
            session = sessions[index % len(sessions)]
            try:
                answer = session.run(None, BAD if index % 100 == 99 else REQUESTS[index % 10])
                right += np.abs(np.hstack(answer) - ANSWERS[index % 10]).max() < 1e-4
            except Exception:
                refused += index % 100 == 99
        return right, refused

    with ThreadPoolExecutor(16) as pool:
        return np.sum(list(pool.map(client, range(16))), axis=0).tolist()


def test_sessions_of_every_back_end_in_one_process():
    sessions = [serve(name) for name in backends.BACKENDS if backends.problem(name) is None]
    assert hammer(sessions * 3, 2100) == [2079, 21]


def serve_100_000_calls(mark, backend):
    session = serve(backend)
    for calls in (10_000, 100_000):
        assert hammer([session], calls) == [calls - calls // 100, calls // 100]
        mark()


def test_memory_stays_flat_over_100_000_calls(device_backend):
    assert growth(serve_100_000_calls, device_backend).item() < 3 * 2**20
