"""scikit-build-core, with nvcc as a requirement only of a build that compiles CUDA."""

import os
from typing import Any

from gpus import generations
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# All parts are pinned together: mixed versions do not compile.
_NVCC = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*; sys_platform == 'linux' and platform_machine == 'x86_64'"


def _nvcc(settings: dict[str, Any] | None) -> list[str]:
    """An option may come by several routes, so any mention of one counts."""
    given = f"{settings} {os.environ.get('CMAKE_ARGS')} {os.environ.get('SKBUILD_CMAKE_DEFINE')}"
    return [_NVCC] if "ORT_OPS_CUDA" in given or generations() else []


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_nvcc(config_settings)]


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_nvcc(config_settings)]
