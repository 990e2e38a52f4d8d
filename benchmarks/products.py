"""Times true float32 Linear and Conv2d on CUDA against PyTorch's, and measures the errors of both against float64.

python -m benchmarks.products
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bound_node import bound_operator
from benchmarks.timing import Action, median_time
from ort_ops.ops.conv2d import CONV_2D, CONV_2D_GRAD
from ort_ops.ops.linear import LINEAR, LINEAR_GRAD

# Rows, inputs and outputs.
LAYERS = [(4096, 384, 384), (4096, 384, 1536), (4096, 768, 3072), (4096, 768, 50304)]
# Side, channels, filters, taps and stride, for 64 images.
CONVOLUTIONS = [(224, 3, 64, 7, 2), (56, 64, 64, 3, 1), (56, 64, 128, 3, 2), (14, 256, 256, 3, 1), (7, 512, 512, 3, 1)]


@dataclass
class Case:
    name: str
    layer: Callable[[Tensor, Tensor], Tensor]
    x: Tensor
    weight: Tensor
    dy: Tensor
    actions: list[Action]  # ours, which fill `results`
    results: list[Tensor]  # Y, dX and dWeight

    def by_pytorch(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        x, weight = (each.detach().to(dtype).requires_grad_() for each in (self.x, self.weight))
        y = self.layer(x, weight)
        return [y.detach(), *torch.autograd.grad(y, (x, weight), self.dy.to(dtype))]

    def run(self) -> None:
        for action in self.actions:
            action()


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda")


def linear(rows: int, inputs: int, outputs: int) -> Case:
    x, weight, dy = _normal(rows, inputs), _normal(outputs, inputs), _normal(rows, outputs)
    y, dx, d_weight = results = [torch.empty_like(each) for each in (dy, x, weight)]
    actions = [
        bound_operator(LINEAR, [x, weight], [y], transposed=1),
        bound_operator(LINEAR, [dy, weight], [dx]),
        bound_operator(LINEAR_GRAD, [dy, x], [d_weight], transposed=1),
    ]
    return Case(f"Linear, {rows} rows, {inputs} to {outputs}", functional.linear, x, weight, dy, actions, results)


def convolution(side: int, channels: int, filters: int, taps: int, stride: int) -> Case:
    x, weight = _normal(64, side, side, channels), _normal(filters, channels, taps, taps)
    dy = _normal(64, side // stride, side // stride, filters)
    y, dx, d_weight = (torch.empty_like(each) for each in (dy, x, weight))
    node = partial(bound_operator, strides=[stride] * 2, pads=[taps // 2] * 4)
    actions = [node(CONV_2D, [x, weight], [y]), node(CONV_2D_GRAD, [dy, x, weight], [dx, d_weight])]

    def layer(x: Tensor, weight: Tensor) -> Tensor:
        return functional.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, taps // 2).permute(0, 2, 3, 1)

    name = f"Conv2d {taps}x{taps} / {stride}, side {side}, {channels} to {filters}"
    return Case(name, layer, x, weight, dy, actions, [y, dx, d_weight])


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    yield from (linear(*sizes) for sizes in LAYERS)
    yield from (convolution(*sizes) for sizes in CONVOLUTIONS)


def worst_error(results: list[Tensor], exact: list[Tensor]) -> float:
    return max(float((result - each).norm() / each.norm()) for result, each in zip(results, exact, strict=True))


def main() -> None:
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    print("| | ours, microseconds | PyTorch | our error | PyTorch's |\n|---|---|---|---|---|")
    for case in cases():
        times = [f"{median_time('cuda', action, 7):.0f}" for action in (case.run, case.by_pytorch)]
        exact = case.by_pytorch(torch.float64)
        errors = [f"{worst_error(results, exact):.1e}" for results in (case.results, case.by_pytorch())]
        print(f"| {' | '.join([case.name, *times, *errors])} |", flush=True)


if __name__ == "__main__":
    main()
