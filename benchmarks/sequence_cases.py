"""The ragged operators for the benchmark, on four spreads of lengths.

PyTorch gets each row's sequence number for free. For the one giant sequence it gets its dense operators, which are its
best there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.kernel_cases import M, Problem, Source

SPREADS = ("even", "long tail", "giant", "tiny")
WIDTHS = (1, 33, 256)
ELEMENTS = 64 * M
COPIES = 4
Reduce = Callable[[Tensor, str], Tensor]


def draw_lengths(spread: str, rows: int, device: str) -> Tensor:
    """About `rows` rows in all, but at least a million tiny sequences."""
    generator = torch.Generator().manual_seed(0)
    if spread == "giant":
        return torch.tensor([rows], device=device)
    if spread == "even":
        return torch.randint(1, 64, (rows // 32,), generator=generator).to(device)
    if spread == "tiny":
        count = max(M, rows * 2 // 3)
        return torch.randint(0, 4, (1_000_003,), generator=generator).to(device).repeat(count // 1_000_003 + 1)[:count]
    return torch.empty(rows // 32).log_normal_(2.33, 1.5, generator=generator).ceil().long().to(device)


@dataclass
class Batch:
    lengths: Tensor
    offsets: Tensor
    owners: Tensor

    @property
    def count(self) -> int:
        return len(self.lengths)

    @property
    def rows(self) -> int:
        return len(self.owners)

    def by_segments(self, x: Tensor, mode: str) -> Tensor:
        flat = x[:, 0] if x.shape[1] == 1 else x  # which has a kernel of its own
        return torch.segment_reduce(flat, mode, offsets=self.offsets, unsafe=True).view(self.count, -1)


@lru_cache(1)
def batch_of(spread: str, width: int, device: str) -> Batch:
    lengths = draw_lengths(spread, ELEMENTS // width, device)
    owners = lengths.new_zeros(int(lengths)) if spread == "giant" else torch.repeat_interleave(lengths)
    return Batch(lengths, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), owners)


def _pooled(x: Tensor, mode: str, lengths: Tensor, owners: Tensor) -> Tensor:
    if len(lengths) == 1:
        return x.amax(0, keepdim=True) if mode == "max" else x.sum(0, keepdim=True)
    start = x.new_zeros(len(lengths), x.shape[1])
    if mode == "max":
        return start.scatter_reduce_(0, owners[:, None].expand_as(x), x, "amax", include_self=False)
    return start.index_add_(0, owners, x)


def _spread(pooled: Tensor, owners: Tensor) -> Tensor:
    return pooled.expand(len(owners), -1) if len(pooled) == 1 else pooled.index_select(0, owners)


def _reducing(op: str, batch: Batch, tensors: list[Tensor], formula: Callable[..., Tensor]) -> Problem:
    """For a `formula(reduce, lengths, owners, *tensors)` that PyTorch can reduce for in two ways."""

    def by_index(lengths: Tensor, owners: Tensor, *given: Tensor) -> list[Tensor]:
        return [formula(lambda x, mode: _pooled(x, mode, lengths, owners), lengths, owners, *given)]

    def by_segments() -> list[Tensor]:
        return [formula(batch.by_segments, batch.lengths, batch.owners, *tensors)]

    other = by_segments if batch.count > 1 else None
    return Problem(op, [*tensors, batch.offsets], by_index, [batch.lengths, batch.owners, *tensors], other_eager=other)


def pool(source: Source, batch: Batch, width: int, mode: str) -> Problem:
    def formula(reduce: Reduce, lengths: Tensor, owners: Tensor, x: Tensor) -> Tensor:
        return reduce(x, "sum") / lengths.clamp(min=1)[:, None] if mode == "mean" else reduce(x, mode)

    problem = _reducing("SequencePool", batch, [source.normal(batch.rows, width)], formula)
    problem.attributes = {"mode": mode}
    if mode == "mean" and batch.count > 1:
        problem.other_eager = lambda: [batch.by_segments(problem.inputs[0], mode)]
    return problem


def pool_dx(source: Source, batch: Batch, width: int, mode: str) -> Problem:
    def formula(lengths: Tensor, owners: Tensor, ends: Tensor, d_out: Tensor) -> list[Tensor]:
        if mode == "last":
            d_x = d_out.new_zeros(len(owners) + 1, d_out.shape[1])
            return [d_x.index_copy_(0, ends, d_out)[1:]]
        return [_spread(d_out / lengths[:, None] if mode == "mean" else d_out, owners).contiguous()]

    d_out, ends = source.normal(batch.count, width), batch.offsets[1:] * (batch.lengths > 0)
    arguments = [batch.lengths, batch.owners, ends, d_out]
    problem = Problem("SequencePoolGrad", [d_out, batch.offsets], formula, arguments, host_input=np.array(batch.rows))
    problem.attributes = {"mode": mode}
    problem.spared_bytes = int((batch.lengths == 0).sum()) * d_out[0].nbytes
    return problem


def max_dx(source: Source, batch: Batch, width: int) -> Problem:
    def formula(reduce: Reduce, lengths: Tensor, owners: Tensor, d_out: Tensor, x: Tensor) -> Tensor:
        """PyTorch need not break ties."""
        return torch.where(x == _spread(reduce(x, "max"), owners), _spread(d_out, owners), 0)

    x = source.normal(batch.rows, width).clamp_(max=3)
    x[batch.offsets[1:][batch.lengths > 0] - 1] = 4  # no ties for the maximum, so that the results agree
    problem = _reducing("SequenceMaxGrad", batch, [source.normal(batch.count, width), x], formula)
    problem.spared_bytes = int((batch.lengths == 0).sum()) * x[0].nbytes
    return problem


def softmax(source: Source, batch: Batch, width: int) -> Problem:
    def formula(reduce: Reduce, lengths: Tensor, owners: Tensor, x: Tensor) -> Tensor:
        powers = (x - _spread(reduce(x, "max"), owners)).exp()
        return powers / _spread(reduce(powers, "sum"), owners)

    return _reducing("SequenceSoftmax", batch, [source.normal(batch.rows, width)], formula)


def softmax_dx(source: Source, batch: Batch, width: int) -> Problem:
    def formula(reduce: Reduce, lengths: Tensor, owners: Tensor, d_out: Tensor, out: Tensor) -> Tensor:
        return out * (d_out - _spread(reduce(d_out * out, "sum"), owners))

    out = source.normal(batch.rows, width).abs_().div_(batch.lengths.clamp(max=4096)[batch.owners, None])
    return _reducing("SequenceSoftmaxGrad", batch, [source.normal(batch.rows, width), out], formula)


def repeat(source: Source, batch: Batch, width: int, backward: bool) -> Problem:
    """On the first quarter of the rows. PyTorch gets the source of each row for free."""
    lengths = batch.lengths // COPIES if batch.count == 1 else batch.lengths[: batch.count // COPIES]
    offsets, copies = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), lengths.repeat_interleave(COPIES)
    rows, shifts = int(offsets[-1]), offsets[:-1].repeat_interleave(COPIES) - (copies.cumsum(0) - copies)
    sources = torch.arange(rows * COPIES, device=source.device)
    sources = sources % rows if batch.count == 1 else sources + shifts.repeat_interleave(copies)
    x = source.normal(rows * COPIES if backward else rows, width)
    inputs = [x, offsets, source.integers(np.array(COPIES))]
    if not backward:
        return Problem("SequenceRepeat", inputs, lambda x, sources: [x.index_select(0, sources)], [x, sources])

    def formula(d_out: Tensor, sources: Tensor) -> list[Tensor]:
        return [d_out.new_zeros(len(d_out) // COPIES, d_out.shape[1]).index_add_(0, sources, d_out)]

    return Problem("SequenceRepeatGrad", inputs, formula, [x, sources], host_input=np.array(rows))


OPERATIONS: dict[str, Callable[[Source, Batch, int], Problem]] = {
    **{f"pool {mode}": partial(pool, mode=mode) for mode in ("sum", "mean", "max")},
    **{f"pool {mode} dX": partial(pool_dx, mode=mode) for mode in ("sum", "mean", "last")},
    "pool max dX": max_dx,
    "softmax": softmax,
    "softmax dX": softmax_dx,
    "repeat": partial(repeat, backward=False),
    "repeat dX": partial(repeat, backward=True),
}
