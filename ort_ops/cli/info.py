"""`ort-ops info`"""

import argparse
import platform
from importlib import metadata
from typing import Any

import onnxruntime as ort

from ort_ops.runtime import backends, libraries


def add_to(commands: Any) -> None:
    summary = "show versions, and which back ends work here"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=run)


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def run(arguments: argparse.Namespace) -> None:
    runtimes = backends.installed_runtimes()
    versions = {
        "ort-ops": version("ort-ops"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "ONNX Runtime": f"{ort.__version__} ({', '.join(runtimes) or 'from no known package'})",
        **{name: version(name) for name in ("onnxruntime-extensions", "onnx", "onnx-ir", "numpy")},
    }
    for name, found in versions.items():
        print(f"{name:24}{found}")
    print("\nBack ends")
    for name in backends.BACKENDS:
        if (problem := backends.problem(name)) is not None:
            print(f"  {name:10}does not work. {problem}")
        else:
            print(f"  {name:10}works" + (f" ({libraries.library_path(name)})" if name in libraries.NATIVE else ""))
    print(f"  {'auto':10}is {backends.resolve('auto')}")
    if len(runtimes) > 1:
        print(
            "\nBoth onnxruntime and onnxruntime-gpu are installed, and overwrite each other's files. "
            "Run: pip uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
