"""What the kernel benchmark measures: one node, its inputs, and the same computation in PyTorch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

Formula = Callable[[], list[Tensor]]
M = 1 << 20


@dataclass
class Problem:
    op: str
    inputs: list[Tensor]
    formula: Callable[..., list[Tensor]]  # of `arguments`; also the one that is compiled
    arguments: list[Tensor]
    outputs: tuple[str, ...] = ("out",)  # "" for an unwanted one
    attributes: dict[str, int | str] = field(default_factory=dict)
    host_input: np.ndarray | None = None  # follows `inputs`
    unread: tuple[int, ...] = ()  # inputs whose elements the result does not depend on
    other_eager: Formula | None = None  # eager's time is the better of the two
    spared_bytes: int = 0  # of the other inputs, what need not be read

    def input_bytes(self) -> int:
        return sum(tensor.nbytes for i, tensor in enumerate(self.inputs) if i not in self.unread) - self.spared_bytes


@dataclass
class Source:
    """Makes inputs on one device."""

    device: str
    dtype: torch.dtype

    def normal(self, *shape: int) -> Tensor:
        # A long random pattern, repeated: drawing every element would take longer than the benchmark.
        size, pattern = math.prod(shape), torch.randn(1_000_003, device=self.device).to(self.dtype)
        return pattern.repeat(-(-size // len(pattern)))[:size].view(shape)

    def integers(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device)


def smooth_l1(source: Source, shape: tuple[int, int]) -> Problem:
    def formula(x: Tensor, y: Tensor) -> list[Tensor]:
        return [torch.nn.functional.smooth_l1_loss(x, y, reduction="none").sum(1, keepdim=True)]

    inputs = [source.normal(*shape), source.normal(*shape)]
    return Problem("SmoothL1Loss", inputs, formula, inputs)


def smooth_l1_dx(source: Source, shape: tuple[int, int]) -> Problem:
    def formula(d_out: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return [torch.ops.aten.smooth_l1_loss_backward(d_out.expand_as(x), x, y, 0, 1.0)]

    inputs = [source.normal(shape[0], 1), source.normal(*shape), source.normal(*shape)]
    return Problem("SmoothL1LossGrad", inputs, formula, inputs)


def scores_and_labels(source: Source, count: int, label_type: torch.dtype | None = None) -> list[Tensor]:
    return [source.normal(count, 1), (source.normal(count, 1) > 0).to(label_type or source.dtype)]


def huber(source: Source, count: int, label_type: torch.dtype | None = None) -> Problem:
    def formula(x: Tensor, y: Tensor) -> list[Tensor]:
        v = x * (2 * y - 1)
        return [torch.where(v < -1, -4 * v, (1 - v).clamp(min=0).square())]

    inputs = scores_and_labels(source, count, label_type)
    return Problem("ModifiedHuberLoss", inputs, formula, inputs)


def huber_dx(source: Source, count: int) -> Problem:
    def formula(d_out: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        sign = 2 * y - 1
        return [d_out * sign * -2 * (1 - x * sign).clamp(0, 2)]

    inputs = [source.normal(count, 1), *scores_and_labels(source, count)]
    return Problem("ModifiedHuberLossGrad", inputs, formula, inputs)


def mul(source: Source, shape: tuple[int, int, int]) -> Problem:
    inputs = [source.normal(*shape), source.normal(shape[1])]
    return Problem("ElementwiseMul", inputs, lambda x, y: [x * y[:, None]], inputs, attributes={"axis": 1})


def mul_gradients(source: Source, shape: tuple[int, int, int], with_dx: bool) -> Problem:
    def formula(d_out: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        dy = (d_out * x).sum((0, 2))
        return [d_out * y[:, None], dy] if with_dx else [dy]

    inputs = [source.normal(*shape), source.normal(*shape), source.normal(shape[1])]
    outputs, unread = (("dx", "dy"), ()) if with_dx else (("", "dy"), (2,))
    return Problem("ElementwiseMulGrad", inputs, formula, inputs, outputs, {"axis": 1}, unread=unread)


def sum_to_shape(source: Source, shape: tuple[int, int, int]) -> Problem:
    inputs, target = [source.normal(*shape)], np.array([shape[1], 1])
    return Problem("SumToShape", inputs, lambda x: [x.sum((0, 2))[:, None]], inputs, host_input=target)


def sequence_lengths(kind: str, count: int) -> np.ndarray:
    """A mean of 32 rows. If skewed, one sequence has half of all rows."""
    generator = np.random.default_rng(0)
    if kind == "even":
        return generator.integers(1, 64, count)
    lengths = generator.integers(1, 32, count)
    lengths[count // 3] = 16 * count
    return lengths


def expand(source: Source, kind: str, count: int, width: int) -> Problem:
    lengths = sequence_lengths(kind, count)
    rows, x = int(lengths.sum()), source.normal(count, width)
    inputs = [x, source.integers(np.append(0, lengths.cumsum())), source.normal(rows, 1)]

    def formula(x: Tensor, repeats: Tensor) -> list[Tensor]:
        return [x.repeat_interleave(repeats, dim=0, output_size=rows)]

    return Problem("SequenceExpand", inputs, formula, [x, source.integers(lengths)], unread=(2,))


def add_by_row(rows: int) -> Callable[[Tensor, Tensor], list[Tensor]]:
    return lambda updates, indices: [updates.new_zeros(rows, updates.shape[1]).index_add_(0, indices, updates)]


def expand_dx(source: Source, kind: str, count: int, width: int) -> Problem:
    lengths = sequence_lengths(kind, count)
    d_out, offsets = source.normal(int(lengths.sum()), width), source.integers(np.append(0, lengths.cumsum()))
    owners = source.integers(np.repeat(np.arange(count), lengths))  # PyTorch gets these for free
    return Problem(
        "SequenceExpandGrad",
        [d_out, offsets],
        add_by_row(count),
        [d_out, owners],
        other_eager=lambda: [torch.segment_reduce(d_out, "sum", offsets=offsets, unsafe=True)],
    )


def index_add(source: Source, count: int, width: int, rows: int) -> Problem:
    inputs = [source.normal(count, width), source.integers(np.random.default_rng(0).integers(0, rows, count))]
    return Problem("IndexAdd", inputs, add_by_row(rows), inputs, host_input=np.array(rows))


def label(*sizes: int) -> str:
    return " x ".join(f"{size // M}M" if size % M == 0 else str(size) for size in sizes)


def cases() -> Iterator[tuple[str, Callable[[Source], Problem]]]:
    for rows in [(65536, 1024), (16 * M, 4), (65536, 1023), (2 * M, 33), (20 * M, 3), (1, 64 * M)]:
        yield f"smooth L1, {label(*rows)}", partial(smooth_l1, shape=rows)
        yield f"smooth L1 dX, {label(*rows)}", partial(smooth_l1_dx, shape=rows)
    yield "modified Huber, 64M", partial(huber, count=64 * M)
    yield "modified Huber, 64M, int64 labels", partial(huber, count=64 * M, label_type=torch.int64)
    yield "modified Huber dX, 64M", partial(huber_dx, count=64 * M)
    usual = [(64, 256, 4096), (65536, 1024, 1)]
    one_large_part = [(4 * M, 4, 4), (4, 4 * M, 4), (4, 4, 4 * M)]
    for shape in [*usual, *one_large_part, (63, 255, 4097), (65537, 1023, 1), (3, 7_000_001, 3)]:
        yield f"multiply, {label(*shape)}", partial(mul, shape=shape)
        yield f"multiply dY, {label(*shape)}", partial(mul_gradients, shape=shape, with_dx=False)
        yield f"multiply dX and dY, {label(*shape)}", partial(mul_gradients, shape=shape, with_dx=True)
    for shape in usual:
        yield f"sum to shape, {label(*shape)}", partial(sum_to_shape, shape=shape)
    narrow = [("even", M // 2, 4), ("even", 2 * M, 1)]
    for kind, count, width in [("even", 8192, 256), ("skewed", 8192, 256), ("even", 8192, 255), *narrow]:
        name = f"{label(count)} {kind} sequences, width {width}"
        yield f"expand, {name}", partial(expand, kind=kind, count=count, width=width)
        yield f"expand dX, {name}", partial(expand_dx, kind=kind, count=count, width=width)
    for count, width, into in [(4096, 384, 30522), (4 * M, 1, 65536), (20000, 384, 4)]:
        yield f"index add, {label(count, width)} into {into}", partial(index_add, count=count, width=width, rows=into)
