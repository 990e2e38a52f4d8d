"""The losses of language models and sentence encoders."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ort_ops import arguments
from ort_ops.errors import InputError, ModelError
from ort_ops.ir import Symbol, Value, ValueCheck, dims, dtypes, idioms
from ort_ops.ops.cross_entropy import CROSS_ENTROPY, divisor
from ort_ops.passes.language import scoring
from ort_ops.passes.model.head import POOLINGS, pooled
from ort_ops.step.losses.base import Loss, surprise
from ort_ops.step.objective import Objective, Term
from ort_ops.target import DECODER_PREFIX, GROUPS, MASK, PADDING, SCORED, SIGNS, TARGET, TOKENS, Kind, Target

_SCORED = Symbol(SCORED)


def _mean(losses: Value, count: Value) -> list[Term]:
    count = count.astype(dtypes.DOUBLE)
    return [Term(losses.astype(dtypes.DOUBLE).sum() / divisor(count), count)]


@dataclass(frozen=True, kw_only=True)
class _OfTokens(Loss):
    output: str | None = None

    @property
    def _reads_tokens(self) -> bool:
        return True

    def _logits(self, objective: Objective, kind: Kind) -> tuple[Value, Target]:
        usual = "logits" if objective.default_output is None and "logits" in objective.program.outputs else None
        logits = objective.scores(self.output or usual)
        if logits.shape is None or logits.rank != 3 or logits.shape[1] == 1 or "hidden_state" in str(logits.name):
            raise ModelError(
                f"The loss needs logits [batch, length, vocabulary], but {logits.name!r} is {dims.show(logits.shape)}. "
                "Export the model with its last layer, and for all positions."
            )
        classes = logits.shape[2] if isinstance(logits.shape[2], int) else None
        return logits, Target(TARGET, str(logits.name), kind, classes, ignore_index=PADDING)

    def _scored(self, objective: Objective, logits: Value) -> tuple[Value | None, Value]:
        """Which of the flattened tokens to score, or None for all, and the token that should follow each."""
        g = logits.builder
        if objective.program.packing is not None:  # the Trainer has worked both out, and checked them
            return objective.input(SCORED, dtypes.INT64, (_SCORED,)), objective.input(TARGET, dtypes.INT64, (_SCORED,))
        has_encoder = DECODER_PREFIX + TOKENS in g.inputs
        labels = objective.input(TARGET, dtypes.INT64, g.inputs[DECODER_PREFIX * has_encoder + TOKENS].shape)
        wrong = ((labels < 0) & ~labels.equal(PADDING)) | (labels >= idioms.size_of(logits, 2))
        message = f"{TARGET}[{{index}}] is {{found:.0f}}, which is neither a token nor {PADDING}."
        objective.checks.append(ValueCheck(message, wrong.reshape(-1), labels.reshape(-1)))
        if not has_encoder:
            is_real = g.inputs[MASK].astype(dtypes.BOOL)
            following = g.Where(is_real[:, 1:] & is_real[:, :-1], labels[:, 1:], PADDING)
            labels = g.Pad(following, [0, 0, 0, 1], PADDING)
        return None, labels.reshape(-1)


@dataclass(frozen=True, kw_only=True)
class NextToken(_OfTokens):
    """The mean cross-entropy of each token, given those before it. The target lines up with `input_ids`."""

    def _terms(self, objective: Objective) -> list[Term]:
        logits, target = self._logits(objective, "tokens")
        scored, labels = self._scored(objective, logits)
        losses = scoring.token_losses(scoring.rows_of(logits, scored), labels)
        objective.record(target, losses)
        return _mean(losses, idioms.count(labels >= 0))


@dataclass(frozen=True, kw_only=True)
class DPO(_OfTokens):
    """Direct preference optimisation, on pairs of a chosen and a rejected answer.

    The reference is the model without its adapters. A smaller `beta` lets the two differ more.
    """

    beta: float = 0.1

    def _terms(self, objective: Objective) -> list[Term]:
        beta, named = arguments.number("beta", self.beta, above_zero=True), objective.program.builder.named
        logits, target = self._logits(objective, "preferences")
        if objective.program.packing is None:
            raise InputError("A step file cannot lay out the pairs of dpo. Use a Trainer.")
        if not objective.adapters or objective.trains_the_base:
            raise InputError(
                "dpo compares the model with its base, which must stay as it is. Pass `lora`, and no `trainable`."
            )
        sites = [site for adapter in objective.adapters for site in adapter.sites if site[1] in named]
        reference = scoring.recomputed(logits, {named[output]: named[base] for output, base in sites})
        scored, labels = self._scored(objective, logits)
        before, now = (scoring.token_losses(scoring.rows_of(each, scored), labels) for each in (reference, logits))
        signs = objective.input(SIGNS, dtypes.FLOAT, (Symbol("pairs"), _SCORED))
        margins = (signs.astype(now) * (before - now)).sum(1) * beta
        objective.record(target, margins)
        return _mean(surprise(margins), margins.builder.Size(margins))


@dataclass(frozen=True, kw_only=True)
class Contrastive(Loss):
    """For rows of an anchor, its match and any hard negatives. Each anchor must pick its match from the whole batch.

    The logits are cosine similarities times `scale`. `pooling` is for an output that has a vector for each token.
    """

    output: str | None = None
    scale: float = 20.0
    pooling: str = "mean"

    def _terms(self, objective: Objective) -> list[Term]:
        scale, outputs = arguments.number("scale", self.scale, above_zero=True), objective.program.outputs
        if self.pooling not in POOLINGS[:-1]:
            raise InputError(f"pooling is {self.pooling!r}, but must be one of {', '.join(POOLINGS[:-1])}.")
        usual = "sentence_embedding" if objective.default_output is None and "sentence_embedding" in outputs else None
        output = objective.scores(self.output or usual)
        g, vectors = output.builder, idioms.widen(output)
        vectors = vectors if output.rank == 2 else pooled(objective.program, vectors, self.pooling, None)
        vectors = vectors / g.Sqrt(g.Max((vectors * vectors).sum(1, keepdims=True), 1e-24))
        grouped = vectors[objective.input(GROUPS, dtypes.INT64, (Symbol("groups"), Symbol("group_size")))]
        candidates = grouped[:, 1:].transpose(1, 0, 2).reshape(-1, idioms.size_of(vectors, 1))
        logits, labels = grouped[:, 0] @ candidates.transpose(1, 0) * scale, idioms.arange(idioms.size_of(grouped, 0))
        is_match = labels[:, None].equal(idioms.arange(idioms.size_of(candidates, 0)))
        margins = idioms.masked(logits, is_match).sum(1) - g.Where(is_match, -np.finfo(np.float32).max, logits).max(1)
        objective.record(Target(GROUPS, str(output.name), "matches"), margins)
        mean, count, _ = CROSS_ENTROPY(logits, labels, name="loss")
        return [Term(mean, count)]
