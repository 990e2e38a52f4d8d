"""The `ort-ops` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from ort_ops.cli import check, info, profile, train, transform
from ort_ops.errors import Error

_INTERRUPTED = 130  # as shells report Ctrl-C


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ort-ops", description="Train ONNX models on stock ONNX Runtime.")
    parser.add_argument("--version", action="version", version=f"ort-ops {info.version('ort-ops')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (info, check, profile, train, transform):
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may not fit the terminal's encoding
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            return arguments.run(arguments) or 0
        except Error as error:
            print(f"error: {error}", file=sys.stderr)
        except MemoryError:
            print("error: Out of memory. Try a smaller --batch-size.", file=sys.stderr)
        except BrokenPipeError:  # as after `| head`
            sys.stdout = None  # or flushing it at exit would fail again
        except KeyboardInterrupt:
            return _INTERRUPTED
    return 1
