"""Look at a run now and then, and warn when it goes on without learning what it should."""

import math
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from ort_ops.errors import InputError
from ort_ops.passes.model import edits
from ort_ops.step import layout
from ort_ops.step.options import Options
from ort_ops.step.pipeline import Inference
from ort_ops.step.plan import Plan
from ort_ops.target import TOKENS
from ort_ops.trainer.stepper import Evaluation, Stepper

_TRIALS, _BATCHES_IN_A_TRIAL = (0, 64, 512), 4  # the steps at which they start
_STATISTICS_HAVE_SETTLED = 512
_MUCH_WORSE, _NATS_THAT_MATTER = 1.5, 0.1
_FEWEST_TOKENS = 4  # that are unlikely to be equal by chance


class ScheduleEndCheck:
    """Reads the state only when the end could have come, since that waits for a GPU."""

    def __init__(self) -> None:
        self._safe_steps: float = 0

    def __call__(self, stepper: Stepper, feeds: Mapping[str, np.ndarray]) -> None:
        self._safe_steps -= 1
        if self._safe_steps > 0:
            return
        length = stepper.scalar(layout.SCHEDULE_STEPS)
        # Each update takes at least one step, and the end of a fit may ask for it early.
        self._safe_steps = length - stepper.scalar(layout.UPDATES)
        if length and self._safe_steps <= 0:
            self._safe_steps = math.inf
            warnings.warn(
                f"The learning-rate schedule ended after {length} updates, so the rate is now 0 and the weights no "
                "longer change. Give Cosine or Linear the `steps` of the whole run, or fit all epochs at once.",
                stacklevel=2,
            )


def has_learnt_statistics(plan: Plan) -> bool:
    """Whether a BatchNormalization that will use the batch's statistics comes with a variance of its own."""
    stored = plan.program.source.graph.initializers
    variances = (edits.stored(stored.get(str(node.input(4).name))) for node in plan.batch_norms)
    return any(tensor is not None and not edits.is_uniform(tensor.numpy()) for tensor in variances)


class BatchStatisticsCheck:
    """Compares the loss of a few batches under their own statistics with that under the running ones."""

    def __init__(self, options: Options) -> None:
        self._options, self._identity = options, ""
        self._sessions: list[Evaluation] = []  # with the batch's statistics, and with the running ones
        self._steps, self._is_over = -1, False
        self._losses: list[list[float]] = []

    def __call__(self, stepper: Stepper, feeds: Mapping[str, np.ndarray]) -> None:
        self._steps += 1
        if self._is_over or not any(0 <= self._steps - start < _BATCHES_IN_A_TRIAL for start in _TRIALS):
            return
        if self._steps in _TRIALS:
            self._losses = []
        if not self._sessions or self._identity != stepper.run.identity:
            run, is_native = stepper.run, stepper.backend == "cuda"  # where each new kind of convolution costs a search
            inference = Inference(run.model, run.adaptation, stepper.state.names, run.adapters, is_native)
            graphs = (inference.evaluation(self._options, live_norms) for live_norms in (True, False))
            self._sessions = [stepper.open(graph, is_brief=True) for graph in graphs]
            self._identity = stepper.run.identity
        with suppress(InputError), ThreadPoolExecutor(1) as helper:  # the step will say what is wrong with this batch
            helper.submit(stepper.state.variants.find, feeds)  # the step's kernels are made while these sessions run
            means = [stepper.evaluate(each, feeds, with_outputs=False)[0] for each in self._sessions]
            self._losses.append([float(each.sum()) for each in means])
            self._judge(stepper, *np.mean(self._losses, 0))
        if self._is_over or self._steps == _TRIALS[-1] + _BATCHES_IN_A_TRIAL - 1:
            self._sessions = []

    def _judge(self, stepper: Stepper, own: float, running: float) -> None:
        # Running statistics lag at first, so only later is it a fault that they do worse.
        gap = abs(own - running) if self._steps >= _STATISTICS_HAVE_SETTLED else own - running
        least = 0 if stepper.inputs.labelled is None else _NATS_THAT_MATTER
        if gap > max((_MUCH_WORSE - 1) * abs(min(own, running)), least):
            self._is_over = True
            warnings.warn(
                f"BatchNormalization is changing this pretrained model: the same batches have a loss of {own:.3g} with "
                f"their own statistics, and of {running:.3g} with the stored ones. Small or uniform batches do that. "
                'Pass batch_norm="frozen" (--batch-norm frozen) to keep the stored ones, or "train" to go on as now.',
                stacklevel=2,
            )


class UnshiftedLabelsCheck:
    """transformers takes labels that equal the tokens, and shifts them. cross_entropy does not."""

    def __call__(self, stepper: Stepper, feeds: Mapping[str, np.ndarray]) -> None:
        stepper.observers = [each for each in stepper.observers if each is not self]
        target, tokens = stepper.inputs.labelled, feeds.get(TOKENS)
        if target is None or tokens is None or (labels := feeds[target.name]).shape != tokens.shape:
            return
        counted = labels != target.ignore_index
        if counted.sum() >= _FEWEST_TOKENS and np.array_equal(labels[counted], tokens[counted]):
            warnings.warn(
                f"{target.name!r} equals {TOKENS!r}, and this loss does not shift it, so the model learns to repeat "
                'each token. To learn the next one, pass loss="next_token" (--loss next_token).',
                stacklevel=2,
            )
