"""Takes a case's step in several ways, and judges each against float64.

How far a result may be off is measured, not guessed: the float64 run is repeated with every operand disturbed by a few
roundings. That widens the margin just where a sum cancels, or a Relu or a maximum could fall the other way.
"""

import contextlib
import re
import warnings
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import numpy as np
import onnxruntime as ort
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ort_ops
from ort_ops.ir.operator import INTERNAL_DOMAIN
from ort_ops.onnx_io.export import to_model
from ort_ops.passes.canonicalise.variadic import split_variadic
from ort_ops.passes.model import probabilities
from ort_ops.runtime import backends
from ort_ops.runtime.session import open_session
from ort_ops.step import backward, forward
from ort_ops.step.draft import Draft
from ort_ops.step.options import Options
from ort_ops.step.plan import make_plan
from tests.random_graphs.cases import draw
from tests.random_graphs.draft import MOST_ELEMENTS
from tests.random_graphs.float64 import LOSSES
from tests.support import run

# The relative size of the disturbance, and the share of a tensor's largest entry that is always allowed.
_SINGLE = 1e-6
_ROUNDING = {"float64": (1e-14, 1e-10), "float32": (_SINGLE, 5e-5), "float16": (1e-3, 4e-3), "bfloat16": (8e-3, 3e-2)}
_ARITHMETIC = re.compile(
    r"add|r?sub|mul|div|pow|exp|log|(add|b)?mm|mv|dot|sum|mean|cumsum|convolution.*|avg_pool.*|.*softmax.*|logsumexp|"
    r"(sigmoid|tanh)_backward|.*_loss.*|index_add|scatter_add|upsample_.*linear.*"
)
_SATURATING = ("cos", "erf", "sigmoid", "sin", "tanh")
RATE = 2.0**20  # so large that the old weight's rounding is nothing beside the gradient
_NOISE = torch.randn(4 * MOST_ELEMENTS, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
_STEPS_TO_REPLAY, _STEPS_TO_FIND_A_SCALE = 4, 17


@dataclass
class Verdict:
    faults: list[str] = field(default_factory=list)
    is_the_runtimes: bool = False  # the plain graph is right on the CPU, and ONNX Runtime's CUDA kernels get it wrong
    margin: float = 0.0  # the allowed error over the size of the result, for the most tightly held gradient


class _Disturbed(TorchDispatchMode):
    """Moves the operands of all arithmetic, forward and backward, by a relative `size`."""

    def __init__(self, size, seed):
        super().__init__()
        self._size, self._random = size, np.random.default_rng(seed)

    def _moved(self, value):
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float64 or value.numel() > len(_NOISE) // 2:
            return value
        start = self._random.integers(len(_NOISE) // 2)
        return value * (1 + self._size * _NOISE[start : start + value.numel()].reshape(value.shape))

    def __torch_dispatch__(self, function, types, operands=(), keywords=None):
        name = function.overloadpacket.__name__
        if not _ARITHMETIC.fullmatch(name):
            result = function(*operands, **keywords or {})
            if name == "sigmoid":  # ONNX Runtime takes the lower half from the upper, and so loses its small values
                result = 1 - (1 - result)
            # Where these are flat, rounding makes ties of what differs in float64.
            return result.float().double() if name in _SATURATING and abs(self._size) >= _SINGLE else result
        settings = 1 if name == "pow" else len(operands)
        result = function(*map(self._moved, operands[:settings]), *operands[settings:], **keywords or {})
        # ONNX Runtime adds in order, so that its error grows with the length.
        drift = np.clip(self._size, -_SINGLE, _SINGLE)
        if name in ("sum", "mean"):
            return result * (1 + drift * operands[0].numel() / result.numel() / 1024)
        if name == "logsumexp":
            return result + drift * operands[0].numel() / result.numel() / 1024
        if name in ("_softmax", "_log_softmax"):
            drift *= 1 + operands[0].shape[operands[1]] / 1024
            return result * (1 + drift) if name == "_softmax" else result + drift
        return result


class _Rounded(_Disturbed):
    """Rounds the operands to bfloat16. Where many are alike, their errors add up as random ones do not."""

    def __init__(self):
        super().__init__(size=0, seed=0)

    def _moved(self, value):
        return value.bfloat16().double() if isinstance(value, torch.Tensor) and value.dtype == torch.float64 else value


def _in_float64(case, disturbance=contextlib.nullcontext()):  # noqa: B008
    """The loss and each gradient."""
    values = {leaf: leaf.value.clone().requires_grad_() for leaf in case.trained}
    with disturbance:
        for node in case.draft.nodes:
            operands = [each and values.get(each, each.value) for each in node.inputs]
            values.update(zip(node.outputs, case.draft.evaluate(node, operands), strict=True))
        loss = LOSSES[case.loss](values[case.output], case.target.value)
        gradients = torch.autograd.grad(loss, [values[leaf] for leaf in case.trained], materialize_grads=True)
    return {"loss": loss.detach().numpy()} | {
        leaf.name: each.numpy() for leaf, each in zip(case.trained, gradients, strict=True)
    }


def _allowed(case, exact, rounding, pairs):
    size, share = _ROUNDING[rounding]
    runs = [_in_float64(case, _Disturbed(sign * size, seed)) for seed in range(pairs) for sign in (1, -1)]
    if rounding == "bfloat16" and pairs > 1:
        runs.append(_in_float64(case, _Rounded()))
    allowed = {}
    for name, value in exact.items():
        spread = np.max([abs(each[name] - value) for each in runs], 0)
        allowed[name] = 2 * spread + 4 * np.sqrt(np.mean(spread**2)) + share * abs(value).max() + size * 1e-2
    return allowed


def taking_logits():
    """The oracle's losses take any output for logits. tests/passes/test_probabilities.py covers the other reading."""
    return mock.patch.object(probabilities, "are_probabilities", return_value=False)


def options_of(case):
    own = {"product": lambda y, target: y * target, "cross_entropy": ort_ops.losses.CrossEntropy(axis=-1)}
    return {
        "loss": own.get(case.loss, case.loss),
        "optimizer": ort_ops.optim.SGD(RATE),
        "trainable": [leaf.name for leaf in case.trained],
        "batch_norm": "train" if case.draft.live_batch_norm else "frozen",
        "precision": case.precision,
        "recompute": case.recompute,
    }


def _optimised(case, backend):
    one = ort_ops.Trainer(case.model, backend, threads=1 + len(case.draft.nodes) % 3, **options_of(case))
    state, before = one._stepper.state, one._stepper.weights()  # unlike one.weights(), not rounded to a half type
    for _ in range(_STEPS_TO_REPLAY if backend == "cuda" else 1):
        for name, array in before.items():
            state.write(f"weight/{name}", array)
        updates = state.read("state/updates")
        for _ in range(_STEPS_TO_FIND_A_SCALE):
            loss = float(one.step(case.batch))
            if state.read("state/updates") > updates:
                break
    changes = {name: before[name].astype(np.float64) - after for name, after in one._stepper.weights().items()}
    return {"loss": np.array(loss)} | {leaf.name: changes.get(leaf.name, 0) / RATE for leaf in case.trained}


def _plain(case, graph_optimisers, providers=None):
    """Each node's own gradient rule, with no pattern, no pass and no kernel of ours."""
    options = Options(**options_of(case))
    draft = Draft(make_plan(case.model, options), options)
    forward.enter_training_mode(draft)
    forward.add_loss(draft)
    g, loss = draft.g, draft.loss
    gradients = backward.weight_gradients(draft.plan, loss, g.input("scale", loss.dtype, []))
    outputs = {"loss": loss, **{f"d_{name}": gradient for name, gradient in gradients.items()}}
    g.roots = set(outputs.values())
    split_variadic(g)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    if not graph_optimisers:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = open_session(to_model(g, outputs, INTERNAL_DOMAIN), "standard", settings, providers=providers)
    for scale in 4.0 ** np.arange(8, -1, -1):  # keeps float16 gradients in range
        found = run(session, case.batch | {"state/step": np.array(0), "scale": np.array(scale, loss.dtype.numpy())})
        if all(np.isfinite(each).all() for each in found.values()):
            break
    scaled = {leaf.name: np.asarray(found.get(f"d_{leaf.name}", 0), np.float64) for leaf in case.trained}
    return {"loss": found["loss"]} | {name: gradient / scale for name, gradient in scaled.items()}


def _faults(results, exact, allowed):
    return [
        f"{way}: {name} is off by {np.max(error):.3g}, {np.max(error / allowed[name]):.3g} times what is allowed, "
        f"in {np.sum(~(error <= allowed[name]))} of {value.size} entries of up to {abs(value).max():.3g}"
        for way, found in results.items()
        for name, value in exact.items()
        if not ((error := abs(found[name] - value)) <= allowed[name]).all()
    ]


def faults_of(case, results, rounding):
    """Of results that were computed in the type `rounding`. Also the exact ones, and how far each may be off."""
    exact = _in_float64(case)
    allowed = _allowed(case, exact, rounding, pairs=1)
    if _faults(results, exact, allowed):  # two runs can miss a kink, and are a rough measure
        allowed = {name: 3 * each for name, each in _allowed(case, exact, rounding, pairs=12).items()}
    return _faults(results, exact, allowed), exact, allowed


def _plain_faults_on_the_gpu(case, exact, allowed):
    try:
        with taking_logits():
            return _faults({"plain on the GPU": _plain(case, False, [backends.CUDA, backends.CPU])}, exact, allowed)
    except Exception as error:
        return [f"plain on the GPU: {type(error).__name__}: {error}"]


def judge(seed, backend, graph_optimisers=False):
    """The optimised step on this back end, and the plain one in standard operators. One in eight is also lowered."""
    case, results, verdict = draw(seed), {}, Verdict()
    ways = {
        "optimised": partial(_optimised, backend=backend),
        "plain": partial(_plain, graph_optimisers=graph_optimisers),
    }
    if seed % 8 == 0:
        ways["optimised, then lowered"] = partial(_optimised, backend="standard")
    for way, take_step in ways.items():
        try:
            with warnings.catch_warnings(action="ignore"), taking_logits():
                results[way] = take_step(case)
        except Exception as error:  # each graph is valid, so a refusal is a fault too
            verdict.faults.append(f"{way}: {type(error).__name__}: {error}")
    rounding = case.draft.dtype.name if case.precision == "float32" else case.precision
    faults, exact, allowed = faults_of(case, results, rounding)
    verdict.faults += faults
    if backend == "cuda" and {fault.split(":")[0] for fault in verdict.faults} == {"optimised"}:
        runtimes = _plain_faults_on_the_gpu(case, exact, allowed)
        verdict.faults, verdict.is_the_runtimes = verdict.faults + runtimes, bool(runtimes)
    gradients = [(np.median(allowed[leaf.name]), abs(exact[leaf.name]).max()) for leaf in case.trained]
    verdict.margin = min((float(error / size) for error, size in gradients if size), default=np.inf)
    return verdict
