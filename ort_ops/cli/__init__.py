"""The `ort-ops` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from ort_ops.cli import check, info, profile, train, transform
from ort_ops.errors import Error
from ort_ops.runtime.processes.group import ALONE, Group, end_job, world

_INTERRUPTED = 130  # as shells report Ctrl-C


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ort-ops", description="Train ONNX models on stock ONNX Runtime.")
    parser.add_argument("--version", action="version", version=f"ort-ops {info.version('ort-ops')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (info, check, profile, train, transform):
        module.add_to(commands)
    return parser


def _warn(group: Group, message: object) -> None:
    if not group.rank:
        print(f"warning: {message}", file=sys.stderr)


def _report(group: Group, message: str) -> None:
    if not group.have_all_failed():
        end_job(f"Process {group.rank}: {message}")
    if not group.rank:
        print(f"error: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may not fit the terminal's encoding
    with warnings.catch_warnings():
        group = ALONE
        warnings.showwarning = lambda message, *_, **__: _warn(group, message)
        try:
            group = world() if getattr(arguments, "distributed", False) else ALONE
            return arguments.run(arguments) or 0
        except Error as error:
            _report(group, str(error))
        except MemoryError:
            _report(group, "Out of memory. Try a smaller --batch-size.")
        except BrokenPipeError:  # as after `| head`
            sys.stdout = None  # or flushing it at exit would fail again
        except KeyboardInterrupt:
            return _INTERRUPTED
    return 1
