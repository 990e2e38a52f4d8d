"""Where modules were in earlier releases, for pickles of public objects and for operators written outside."""

import importlib
import sys
from types import ModuleType

_OPTIMISERS = [f"step.optimisers.{name}" for name in ("chain", "gradients", "rules", "schedules")]
_NOW = {
    "graph": [],
    "graph.builder": ["builder"],
    "graph.idioms": ["ir.idioms"],
    "graph.operator": ["ir.operator"],
    "graph.ragged": [],
    "graph.ragged.tensor": ["ragged.tensor"],
    "graph.registry": ["ir.table"],
    "graph.value": ["ir.value"],
    "passes.lora": ["passes.model.lora"],
    "training": [],
    "training.data": [],
    "training.data.data_file": ["data.data_file"],
    "training.history": ["trainer.history"],
    "training.losses": ["step.losses", "step.losses.base"],
    "training.optim": _OPTIMISERS,
    "training.trainer": ["trainer.trainer"],
}

for _old, _homes in _NOW.items():
    _module = sys.modules[f"ort_ops.{_old}"] = ModuleType(f"ort_ops.{_old}")
    for _home in _homes:
        _names = vars(importlib.import_module(f"ort_ops.{_home}"))
        vars(_module).update({name: each for name, each in _names.items() if not name.startswith("__")})
