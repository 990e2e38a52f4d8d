"""Models of tables, of recommendation and of graphs."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from benchmarks.architectures.case import Batch, Case

_FIELDS, _CATEGORIES, _ITEMS = 26, 10_000, 20_000


def mlp() -> Any:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))


def _layers(*widths: int) -> Any:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class DLRM(nn.Module):
    """A table for each field, and the products of all pairs of fields."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(_CATEGORIES, 64) for _ in range(_FIELDS))
        self.register_buffer("pairs", torch.tril_indices(_FIELDS + 1, _FIELDS + 1, -1), persistent=False)
        self.bottom, self.top = _layers(13, 512, 256, 64), _layers(64 + self.pairs.shape[1], 512, 256)
        self.head = nn.Linear(256, 2)

    def forward(self, numbers: Any, categories: Any) -> Any:
        dense = self.bottom(numbers)
        fields = torch.stack([dense, *(table(categories[:, i]) for i, table in enumerate(self.tables))], 1) / 8
        products = (fields @ fields.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.head(self.top(torch.cat([dense, products], 1)))


class GRU4Rec(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items, self.gru = nn.Embedding(_ITEMS, 128), nn.GRU(128, 256, 2, batch_first=True)
        self.head = nn.Linear(256, _ITEMS)

    def forward(self, history: Any) -> Any:
        return self.head(self.gru(self.items(history))[0][:, -1])


def _sum_by_node(messages: Any, targets: Any, nodes: Any) -> Any:
    """As PyTorch Geometric aggregates."""
    index = targets.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return messages.new_zeros(nodes.shape[0], *messages.shape[1:]).scatter_add(0, index, messages)


class GraphSAGE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.own, self.neighbours = (nn.ModuleList(nn.Linear(n, 256) for n in (128, 256, 256)) for _ in range(2))
        self.head = nn.Linear(256, 40)

    def forward(self, x: Any, sources: Any, targets: Any) -> Any:
        degree = _sum_by_node(torch.ones_like(targets, dtype=x.dtype), targets, x).clamp(min=1)[:, None]
        for own, neighbours in zip(self.own, self.neighbours, strict=True):
            x = torch.relu(own(x) + neighbours(_sum_by_node(x[sources], targets, x) / degree))
        return self.head(x)


class GraphAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, 256) for width in (128, 256))
        self.attention, self.head = nn.Parameter(torch.randn(2, 2, 8, 32) / 8), nn.Linear(256, 40)

    def forward(self, x: Any, sources: Any, targets: Any) -> Any:
        for depth, project in enumerate(self.projections):
            heads = project(x).view(-1, 8, 32)
            giving, taking = ((heads * self.attention[depth, side]).sum(-1) for side in (0, 1))
            weights = nn.functional.leaky_relu(giving[sources] + taking[targets], 0.2).exp()
            weights = weights / _sum_by_node(weights, targets, x)[targets]
            x = nn.functional.elu(_sum_by_node(heads[sources] * weights[..., None], targets, x).flatten(1))
        return self.head(x)


def _vectors(rows: int) -> Batch:
    return {"x": torch.randn(rows, 784), "target": torch.randint(10, (rows,))}


def _clicks(rows: int) -> Batch:
    categories = (torch.rand(rows, _FIELDS) ** 3 * _CATEGORIES).long()  # a few are frequent
    return {"numbers": torch.randn(rows, 13), "categories": categories, "target": torch.randint(2, (rows,))}


def _sessions(rows: int, length: int) -> Batch:
    return {"history": torch.randint(_ITEMS, (rows, length)), "target": torch.randint(_ITEMS, (rows,))}


def _graph(nodes: int, edges: int) -> Batch:
    sources, targets = torch.randint(nodes, (2, edges))
    return {"x": torch.randn(nodes, 128), "sources": sources, "targets": targets, "target": torch.randint(40, (nodes,))}


_GRAPH_SIZES = {"cuda": (50_000, 400_000), "cpu": (5_000, 40_000)}
CASES = {
    "mlp": Case(mlp, _vectors, {"cuda": (256,), "cpu": (64,)}),
    "dlrm": Case(DLRM, _clicks, {"cuda": (4096,), "cpu": (1024,)}),
    "sage": Case(GraphSAGE, _graph, _GRAPH_SIZES),
    "gru4rec": Case(GRU4Rec, _sessions, {"cuda": (256, 50), "cpu": (64, 50)}, 2, is_traced=True, is_held_out=True),
    "gat": Case(GraphAttention, _graph, _GRAPH_SIZES, is_held_out=True),
}
