"""One block of additive attention on long-tailed lengths, forward and backward: ragged in ours, padded in PyTorch.

python -m benchmarks.ragged_attention
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor

import ort_ops
from benchmarks.bound_node import CountingAllocator, bind
from benchmarks.kernels import check_agreement, print_row
from benchmarks.sequence_cases import draw_lengths
from benchmarks.timing import median_time, wall_time
from ort_ops import ops
from ort_ops.runtime.backends import default_providers

SEQUENCES, WIDTH, LONGEST = 512, 256, 512
LEAVES = ("state", "keys", "values", "direction")
TARGET = 0.5


@dataclass
class Block:
    run: Callable[[], list[Tensor]]  # gives the context, and then the gradient of each of LEAVES
    peak_bytes: Callable[[], int]  # of inputs, outputs and everything in between


def ragged_model() -> onnx.ModelProto:
    g = ort_ops.Builder()
    shapes: list[list[int | str]] = [["sequences", WIDTH], ["rows", WIDTH], ["rows", WIDTH], [WIDTH, 1]]
    state, keys, values, direction = (
        g.input(name, "float32", shape) for name, shape in zip(LEAVES, shapes, strict=True)
    )
    offsets = g.input("offsets", "int64", [None])
    scores = g.Tanh(ops.sequence_expand(state, offsets, keys) + keys) @ direction
    context = ops.sequence_pool(values * ops.sequence_softmax(scores, offsets), offsets)
    return ort_ops.grad(g.model(context=context), wrt=list(LEAVES), output_grad=True)


def padded_formula(state: Tensor, keys: Tensor, values: Tensor, direction: Tensor, mask: Tensor) -> Tensor:
    scores = (torch.tanh(state[:, None] + keys) @ direction)[..., 0].masked_fill(~mask, -torch.inf)
    return torch.bmm(scores.softmax(1)[:, None], values)[:, 0]


def draw_inputs(device: str) -> dict[str, Tensor]:
    lengths = draw_lengths("long tail", 32 * SEQUENCES, device).clamp(max=LONGEST)
    rows = int(lengths.sum())
    counts = {"state": SEQUENCES, "keys": rows, "values": rows, "context_grad": SEQUENCES}
    return {
        **{name: torch.randn(count, WIDTH, device=device) for name, count in counts.items()},
        "direction": torch.randn(WIDTH, 1, device=device) / WIDTH**0.5,
        "offsets": torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]),
    }


def mask_of(inputs: dict[str, Tensor]) -> Tensor:
    lengths = inputs["offsets"].diff()
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


def with_peak(run: Callable[[], list[Tensor]], held: list[Tensor]) -> Block:
    def peak_bytes() -> int:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before + sum(tensor.nbytes for tensor in held)

    return Block(run, peak_bytes)


def ragged_block(inputs: dict[str, Tensor], counted: bool) -> Block:
    """If `counted`, ONNX Runtime takes its memory from PyTorch, which is slow but measures both in one way."""
    device = inputs["state"].device.type
    providers = default_providers(device)
    if counted:
        providers[0][1].update(CountingAllocator.provider_options())
    session = ort_ops.session(ragged_model(), device, providers=providers)
    outputs = {"context": torch.empty_like(inputs["state"])}
    outputs |= {f"{name}_grad": torch.empty_like(inputs[name]) for name in LEAVES}
    binding = bind(session, inputs, outputs)

    def run() -> list[Tensor]:
        session.run_with_iobinding(binding)
        return list(outputs.values())

    return with_peak(run, [*inputs.values(), *outputs.values()])


def padded_block(inputs: dict[str, Tensor], formula: Callable[..., Tensor]) -> Block:
    mask, leaves = mask_of(inputs), {name: inputs[name].clone() for name in LEAVES}
    for name in ("keys", "values"):
        leaves[name] = inputs[name].new_zeros(*mask.shape, WIDTH).index_put_((mask,), inputs[name])
    tensors = [tensor.requires_grad_() for tensor in leaves.values()]

    def run() -> list[Tensor]:
        context = formula(*tensors, mask)
        return [context.detach(), *torch.autograd.grad(context, tensors, inputs["context_grad"])]

    return with_peak(run, [*tensors, mask, inputs["context_grad"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    inputs = draw_inputs("cuda")
    mask = mask_of(inputs)
    blocks = {
        "ours": ragged_block(inputs, counted=False),
        "eager": padded_block(inputs, padded_formula),
        "compile": padded_block(inputs, torch.compile(padded_formula, dynamic=False, fullgraph=True)),
    }
    for peer in ("eager", "compile"):
        check_agreement(blocks["ours"].run(), [each[mask] if each.ndim == 3 else each for each in blocks[peer].run()])
    print(f"{torch.cuda.get_device_name()}; {int(mask.sum())} rows, {mask.numel()} with padding.\n")
    print_row("", "wall clock, µs", "kernels, µs", "memory, MB")
    print_row("---", *["--:"] * 3)
    figures = {}
    for name, block in blocks.items():
        kernels = median_time("cuda", block.run, repeats)
        wall = statistics.median(wall_time("cuda", block.run) for _ in range(repeats))
        memory = (ragged_block(inputs, counted=True) if name == "ours" else block).peak_bytes() / 1e6
        figures[name] = [wall, kernels, memory]
        print_row(name, *(f"{figure:.0f}" for figure in figures[name]))
    shares = [ours / min(theirs) for ours, *theirs in zip(*figures.values(), strict=True)]
    print_row("ours, of the better peer", *(f"{share:.0%}" + ", missed" * (share > TARGET) for share in shares))


if __name__ == "__main__":
    main()
