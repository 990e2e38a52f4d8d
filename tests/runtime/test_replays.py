"""Steps that are replayed as CUDA graphs, against the same steps run node by node."""

import ctypes
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ort_ops
from ort_ops.runtime import cuda_driver as driver
from ort_ops.runtime.gpu import capture, replays
from tests.helpers import assert_same_bits, classification, network, normal, stack, tokens, trainer

CE = {"loss": "cross_entropy"}
pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture
def launches(monkeypatch):
    """A list that grows by one for each replay."""
    seen, launch = [], capture.CudaGraph.launch
    monkeypatch.setattr(capture.CudaGraph, "launch", lambda graph: (seen.append(id(graph)), launch(graph)))
    return seen


def pair(model, **options):
    """Two equal trainers, of which only the first may replay."""
    replaying, plain = (trainer(model, "cuda", **options) for _ in range(2))
    plain._stepper.state._replays = None
    return replaying, plain


def assert_train_alike(replaying, plain, batches):
    losses = [replaying.step(batch) for batch in batches]
    assert [float(loss) for loss in losses] == [float(plain.step(batch)) for batch in batches]
    assert replaying.steps == plain.steps
    assert_same_bits(replaying.weights(), plain.weights())


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
def test_each_step_applies_one_update_whichever_way_it_runs(precision, launches):
    batches = [tokens(*[(4, 5), (3, 9), (400, 60)][seed % 3], seed) for seed in range(21)]
    assert_train_alike(*pair(stack(2, dropout=0.1), precision=precision, **CE), batches)
    assert len(launches) == 21 - 3


def test_statistics_schedules_and_accumulation_are_replayed(launches):
    optim = ort_ops.optim
    optimizer = optim.chain(
        optim.Accumulate(3), optim.ClipByGlobalNorm(0.1), optim.AdamW(0.1), optim.Cosine(9, warmup=2)
    )
    replaying, plain = pair(network(), optimizer=optimizer, **CE)
    for rate in (0.1, 0.5):
        replaying.lr = plain.lr = rate
        assert_train_alike(replaying, plain, [classification()] * 10)
        assert replaying.evaluate(classification(300), 300) == plain.evaluate(classification(300), 300)
    assert len(launches) == 19


def test_standard_kernels_with_tables_and_buffers_of_their_own_are_replayed_rightly():
    g = ort_ops.Builder()
    hidden = g.Gemm(g.input("x", "float32", ["n", 3]), g.weight("w", normal(3, 9)), g.weight("b", normal(9)), alpha=0.5)
    parts = g.node("Split", [hidden, [2, 3, 4]], {"axis": 1}, 3).outputs
    model = g.model(y=g.Tile(g.Concat(*(g.Tanh(part) for part in parts[::-1]), axis=1), [1, 2]))
    batches = [classification(rows) for rows in [5] * 5 + [4000] * 5 + [5] * 3]
    assert_train_alike(*pair(model, **CE), batches)


def test_a_bad_batch_among_running_steps_changes_nothing_and_is_reported_once(launches):
    replaying, plain = pair(stack(2), **CE)
    assert_train_alike(replaying, plain, [tokens()] * 5)
    bad = replaying.step({**tokens(), "target": np.full((4, 5), 11)})
    with pytest.raises(ort_ops.Error, match=r"Step 6: CrossEntropy: target\[0\] is 11"):
        replaying.weights()
    with pytest.raises(ort_ops.Error, match="Step 6"):
        float(bad)
    assert_train_alike(replaying, plain, [tokens()] * 2)

    replaying.step({**tokens(), "x": np.full((4, 5), 11)})
    used = 0
    with pytest.raises(ort_ops.Error, match=r"(?s)Step 8: Gather.*only 11 rows.*was not used"):
        while used < 10:
            replaying.step(tokens())
            used += 1
    for _ in range(used):
        plain.step(tokens())
    assert_train_alike(replaying, plain, [tokens()] * 2)
    assert len(launches) == 10 + used


@pytest.mark.parametrize("rows", [4, 10_000, 600_000])
def test_the_caller_may_reuse_its_arrays_at_once(rows):
    replaying, plain = pair(network(), **CE)
    batch, losses = classification(rows), []
    for seed in range(9):
        batch["x"][...] = normal(1, 3, seed=seed) * np.arange(rows)[:, None] % 3
        losses.append((replaying.step(batch), {name: array.copy() for name, array in batch.items()}))
        batch["x"][...] = np.nan
    assert [float(loss) for loss, _ in losses] == [float(plain.step(kept)) for _, kept in losses]


def test_a_memory_limit_of_the_callers_is_kept(launches):
    providers = [("CUDAExecutionProvider", {"gpu_mem_limit": 1 << 26, "use_tf32": 0})]
    limited, plain = trainer(stack(1), "cuda", providers=providers, **CE), trainer(stack(1), "cuda", **CE)
    plain._stepper.state._replays = None
    assert [limited.step(tokens()) for _ in range(3)] == [plain.step(tokens()) for _ in range(3)]
    with pytest.raises(ort_ops.Error, match="Step 4: Memory ran out"):
        limited.step(tokens(1000, 1000))
    assert not launches


def test_steps_may_come_from_any_thread(launches):
    replaying, plain = pair(stack(1), **CE)
    for seed in range(7):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(replaying.step, tokens(seed=seed)).result() == plain.step(tokens(seed=seed))
    assert len(launches) == 6


def test_two_threads_can_train_at_once():
    def train(_):
        one = trainer(stack(1), "cuda", **CE)
        return [float(one.step(tokens(2 + seed // 6, seed=seed))) for seed in range(30)]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(train, range(2))
    assert first == second == train(0)


def test_sizes_that_depend_on_data_are_never_taken_for_fixed(launches, caplog):
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n"])
    model = g.model(loss=(x * g.weight("w", np.ones(4, np.float32))).sum() / g.Size(g.NonZero(x)).astype(x))
    with caplog.at_level(logging.INFO, "ort_ops"):
        one = trainer(model, "cuda", loss=None, lr=0.0)
        losses = [float(one.step({"x": np.arange(4) <= count % 4})) for count in range(12)]
    assert losses == [1] * 12
    assert not launches and "NonZero" in caplog.text


def test_a_step_that_cannot_be_recorded_goes_on_without_a_graph(launches, caplog):
    g = ort_ops.Builder()
    model = g.model(
        y=g.Acosh(g.Exp(g.input("x", "float32", ["n", 3]) @ g.weight("w", normal(3, 9))) + 1.5)
    )  # it has no CUDA kernel
    with caplog.at_level(logging.INFO, "ort_ops"):
        assert_train_alike(*pair(model, **CE), [classification()] * 7)
    assert not launches and "without CUDA graphs" in caplog.text


def test_a_size_that_becomes_a_bfloat16_number_is_replayed(launches):
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n", 3])
    hidden = (x @ g.weight("w", normal(3, 9))).astype("bfloat16")
    model = g.model(y=(hidden * g.Shape(x)[0].astype("bfloat16")).astype("float32"))
    assert_train_alike(*pair(model, **CE), [classification()] * 6)
    assert len(launches) == 5


def test_the_number_of_graphs_is_bounded(monkeypatch, launches):
    monkeypatch.setattr(replays, "_MOST_GRAPHS", 2)
    monkeypatch.setattr(replays, "_STALE_AFTER", 20)
    replaying, plain = pair(stack(1), **CE)
    assert_train_alike(replaying, plain, [tokens(5 - seed % 4, seed=seed) for seed in range(24)])
    assert len(launches) == 2 * 5
    assert_train_alike(replaying, plain, [tokens(2, seed=seed) for seed in range(30)])
    assert len(launches) > 2 * 5 + 5


def test_freezing_and_recomputation_save_memory():
    sizes = {}
    for name, options in {"plain": {}, "recomputed": {"recompute": True}, "frozen": {"trainable": "head"}}.items():
        one = trainer(stack(16, 128), "cuda", **CE, **options)
        losses = [float(one.step(tokens(64, 64))) for _ in range(5)]
        one.evaluate(tokens(64, 64))
        sizes[name] = one._stepper.state.size
        assert losses[-1] < losses[0]
    assert sizes["frozen"] < sizes["recomputed"] < sizes["plain"] / 2


def test_running_out_of_memory_is_an_error_that_loses_nothing():
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n", 1]) * g.weight("w", np.ones(1, np.float32))
    replaying, plain = pair(g.model(loss=g.Tanh(x @ x.transpose()).mean()), loss=None, trainable="w")
    assert_train_alike(replaying, plain, [{"x": normal(8, 1)}] * 5)
    with pytest.raises(ort_ops.Error, match=r"Step 6: Memory ran out\. The batch has x \[1000000, 1\]"):
        replaying.step({"x": normal(10**6, 1)})
    assert_train_alike(replaying, plain, [{"x": normal(8, 1)}] * 5)


def test_a_trainer_gives_its_memory_back():
    one = trainer(stack(1), "cuda", **CE)
    losses = [one.step(tokens()) for _ in range(6)]
    state = one._stepper.state
    owners = [weakref.ref(each) for each in (state._block, state._pool, state.variants.made[0].session)]
    del one, state
    assert [owner() for owner in owners] == [None] * 3
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_listing_providers_changes_no_bit(precision):
    options = {"precision": precision, **CE}
    listed, plain = (
        trainer(stack(1, width=128), "cuda", providers=each, **options)
        for each in (["CUDAExecutionProvider", "CPUExecutionProvider"], None)
    )
    assert_train_alike(listed, plain, [tokens(16, 16, seed) for seed in range(6)])


def test_a_graph_that_allocates_memory_and_calls_the_host_is_replayed_without_the_call():
    gpu, calls = driver.Gpu(0), []
    result, note = driver.Memory(gpu, 4), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)

    def run():
        scratch = driver.created("cuMemAllocAsync", ctypes.c_size_t(4), gpu.stream)
        driver.call("cuMemsetD32Async", scratch, 7, ctypes.c_size_t(1), gpu.stream)
        driver.call("cuMemsetD32Async", ctypes.c_void_p(result.address), 7, ctypes.c_size_t(1), gpu.stream)
        driver.call("cuMemFreeAsync", scratch, gpu.stream)
        driver.call("cuLaunchHostFunc", gpu.stream, note, None)

    graph = capture.CudaGraph(gpu, run)
    for _ in range(2):
        result.write(0, np.zeros(1, np.int32))
        graph.launch()
        assert (result.read(0, np.zeros(1, np.int32)), calls) == ([7], [])
