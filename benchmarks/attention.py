"""Times FusedAttention and its gradient against PyTorch's scaled_dot_product_attention.

python -m benchmarks.attention [cuda | cpu]
"""

import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from benchmarks.architectures import MODELS
from benchmarks.bound_node import bound_operator
from benchmarks.timing import Action, median_time
from ort_ops.ops.attention import FUSED_ATTENTION, FUSED_ATTENTION_GRAD
from ort_ops.ops.attention_spans import ATTENTION_SPANS

HEADS, SIZES = 12, {"encoder": 32, "gpt2": 64}
PRECISIONS = {"cuda": ["bfloat16", "tf32", "float32"], "cpu": ["float32"]}


def _ours(packed: torch.Tensor, d_out: torch.Tensor, visible: torch.Tensor, tf32: bool) -> dict[str, Action]:
    (batch, length, width), device = d_out.shape, d_out.device
    bias = torch.where(visible, 0, torch.finfo(torch.float32).min)
    spans = torch.empty(batch, 1, length, 3, dtype=torch.int64, device=device)
    out, stats = torch.empty_like(d_out), torch.empty(batch, HEADS, length, 2, device=device)
    inputs = [packed, None, None, bias, None, spans]
    node = partial(bound_operator, heads=HEADS, scale=(width / HEADS) ** -0.5, tf32=int(tf32))
    return {
        "spans": bound_operator(ATTENTION_SPANS, [bias], [spans]),
        "forward": node(FUSED_ATTENTION, inputs, [out, stats]),
        "backward": node(FUSED_ATTENTION_GRAD, [d_out, out, stats, *inputs], [torch.empty_like(packed)]),
    }


def _peer(packed: torch.Tensor, d_out: torch.Tensor, visible: torch.Tensor | None) -> dict[str, Action]:
    """Without `visible` it is told that the mask is causal."""
    q, k, v, d_heads = (x.unflatten(2, (HEADS, -1)).transpose(1, 2) for x in (*packed.chunk(3, 2), d_out))
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    bias = None if visible is None else torch.where(visible, 0, -torch.inf).to(packed.dtype)
    forward = partial(functional.scaled_dot_product_attention, q, k, v, bias, is_causal=visible is None)
    return {
        "PyTorch forward": forward,
        "PyTorch backward": partial(torch.autograd.grad, forward(), (q, k, v), d_heads, retain_graph=True),
    }


def cases(device: str) -> Iterator[tuple[str, dict[str, Action]]]:
    torch.manual_seed(0)
    for model, size in SIZES.items():
        batch, length = MODELS[model].sizes[device]
        keys, is_causal = torch.arange(length), model == "gpt2"
        ends = keys[:, None] + 1 if is_causal else torch.randint(length // 2, length + 1, (batch, 1, 1, 1))
        visible = (keys < ends).expand(batch, 1, length, length).contiguous().to(device)
        for precision in PRECISIONS[device]:
            dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
            packed, d_out = (torch.randn(batch, length, n * HEADS * size).to(device, dtype) for n in (3, 1))
            ours = _ours(packed, d_out, visible, precision == "tf32")
            yield f"{model}, {precision}", ours | _peer(packed, d_out, None if is_causal else visible)


def main(device: str = "cuda") -> None:
    for name, actions in cases(device):
        times = (f"{part} {median_time(device, action, 7):.1f}" for part, action in actions.items())
        print(f"{name}: {', '.join(times)} (microseconds)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
