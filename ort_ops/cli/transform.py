"""`ort-ops grad`, `ort-ops lower` and `ort-ops fuse`"""

import argparse
from typing import Any

from ort_ops import api
from ort_ops.cli import shared


def add_to(commands: Any) -> None:
    grad = shared.command(commands, "grad", "add gradients to a model's outputs", _grad)
    shared.add_destination(grad)
    grad.add_argument("--of", metavar="NAME", help="the value whose sum is differentiated (default: the first output)")
    grad.add_argument("--wrt", **shared.SEVERAL, metavar="NAME", help="inputs or initializers (default: the weights)")
    grad.add_argument("--output-grad", action="store_true", help="take the gradient of --of as a new input")
    grad.add_argument("--suffix", default="_grad", help="ends each gradient's name (default: _grad)")
    shared.add_destination(shared.command(commands, "lower", "rewrite a model in standard operators alone", _lower))
    shared.add_destination(shared.command(commands, "fuse", "put our operators in place of exported patterns", _fuse))


def _grad(arguments: argparse.Namespace) -> None:
    shared.check_destinations(arguments, [arguments.destination])
    api.grad(
        arguments.model,
        arguments.of,
        arguments.wrt,
        arguments.output_grad,
        arguments.suffix,
        path=arguments.destination,
        overwrite=arguments.overwrite,
    )


def _lower(arguments: argparse.Namespace) -> None:
    shared.check_destinations(arguments, [arguments.destination])
    api.lower(arguments.model, path=arguments.destination, overwrite=arguments.overwrite)


def _fuse(arguments: argparse.Namespace) -> None:
    shared.check_destinations(arguments, [arguments.destination])
    changes: list[str] = []
    api.fuse(arguments.model, path=arguments.destination, report=changes.append, overwrite=arguments.overwrite)
    print("\n".join(changes) or "No pattern was found.")
