"""Sample inputs for our operators, a file per operator. Every check in test_operators.py runs on them."""

import importlib
import pkgutil
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    op: str
    label: str
    inputs: list  # float64 arrays stand for the float type under test; None is an omitted input
    attributes: dict = field(default_factory=dict)
    expected: list | None = None  # outputs worked out by hand
    smooth: bool = True  # whether finite differences apply
    error: str | None = None  # the message, after the node's name
    bad_values: bool = False  # whether only the values show the error
    costly: bool = False  # whether to try only a few subsets of the outputs, and all the gradients at once

    def __str__(self):
        return f"{self.op}-{self.label}"


_random = np.random.default_rng(0)


def normal(*shape):
    return _random.normal(size=shape)


def floats(values):
    return np.array(values, np.float64)


def integers(values):
    return np.array(values, np.int64)


def all_cases():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in module.CASES]
