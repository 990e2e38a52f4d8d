"""The step file's format: how its inputs are named, and what its metadata says."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ort_ops.errors import ModelError
from ort_ops.target import Packing, Target

FORMAT_VERSION = 1
WEIGHT, STATE, NEXT = "weight/", "state/", "next/"
STEP, UPDATES = f"{STATE}step", f"{STATE}updates"
LEARNING_RATE, SCHEDULE_STEPS = f"{STATE}learning_rate", f"{STATE}schedule_steps"
AVERAGE = f"{STATE}average/"
ACCUMULATED, COUNTED = f"{STATE}accumulated", f"{STATE}counted"
LOSS_SCALE, STEPS_AT_SCALE = f"{STATE}loss_scale", f"{STATE}steps_at_scale"
_VERSION_KEY, _DESCRIPTION_KEY = "ort_ops.format_version", "ort_ops.step"
MANIFEST_KEY = "ort_ops.web"  # in a step for other runtimes, in place of those two


def is_state(name: str | None) -> bool:
    return name is not None and name.startswith((WEIGHT, STATE))


def is_step(metadata: Mapping[str, str]) -> bool:
    return _DESCRIPTION_KEY in metadata or MANIFEST_KEY in metadata


@dataclass(frozen=True)
class Description:
    batch: list[str]  # the inputs that the caller feeds
    unused: list[str]  # inputs of the model that are not fed, such as caches and what only switched Dropout
    targets: list[Target]
    trained: list[str]  # the weights that get gradients
    messages: list[str]  # a template for each status code, from 1
    batches_per_update: int = 1
    precision: str = "float32"
    ends_at_zero: bool = False  # whether a schedule takes the rate to 0
    adaptation: dict[str, Any] = field(default_factory=dict)  # the fields of an Adaptation
    schedules: list[dict[str, Any]] | None = None  # each one's class and fields; None if they were not noted
    batch_obstacle: str | None = None  # why the batch is fixed at one row
    packing: Packing | None = None
    longest: int | None = None  # of a language model's texts
    is_fused: bool = False  # whether a graph for inference has been through the step's passes

    def to_metadata(self) -> dict[str, str]:
        return {_VERSION_KEY: str(FORMAT_VERSION), _DESCRIPTION_KEY: json.dumps(asdict(self), default=int)}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> Description:
        if (version := metadata[_VERSION_KEY]) != str(FORMAT_VERSION):
            raise ModelError(
                f"The step has format {version}, but this ort-ops reads {FORMAT_VERSION}. Upgrade ort-ops."
            )
        fields = json.loads(metadata[_DESCRIPTION_KEY])
        return Description(**{**fields, "targets": [Target(**target) for target in fields["targets"]]})
