"""Lists the lines and branches of kernels/ that did not run, from the counts in a build folder. See .ci/coverage.

A template's instantiations are merged: a line or a branch is covered if any of them took it.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def host_lines(file: dict[str, Any]) -> list[dict[str, Any]]:
    """Leaves out lone braces, and device functions, to which nvcc gives a body on the host that never runs."""
    source = Path(file["file"]).read_text().splitlines()

    def is_for_device(start: int) -> bool:
        declaration = re.split(r"[;{}]", "".join(source[: start - 1]))[-1] + source[start - 1]
        return bool(re.search("__global__|__device__", declaration)) and "__host__" not in declaration

    stubs = {function["name"] for function in file["functions"] if is_for_device(function["start_line"])}
    lines = (line for line in file["lines"] if line.get("function_name") not in stubs)
    return [line for line in lines if source[line["line_number"] - 1].strip() != "}"]


def records(build: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """gcov's record of each line in each function, with the name of its file."""
    for notes in sorted([*build.glob("*.gcno"), *build.glob("CMakeFiles/*.dir/**/*.gcno")]):
        command = ["gcov", "--json-format", "--stdout", "--branch-probabilities", str(notes)]
        for file in json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["files"]:
            _, is_ours, name = file["file"].rpartition("/kernels/")
            # nvcc lays lines out anew, so a header that both compilers see is counted for C++ alone.
            if is_ours and name.endswith((".cu", ".cuh")) == notes.name.endswith(".cu.gcno"):
                yield from ((name, line) for line in host_lines(file))


def decisions(branches: list[dict[str, Any]]) -> list[int]:
    """The branches' counts. gcov lists a call that may throw as two branches, which are left out."""
    throws = {index for index, branch in enumerate(branches) if branch["throw"]}
    return [branch["count"] for index, branch in enumerate(branches) if not {index, index + 1} & throws]


def report(title: str, counts: Counter[tuple[Any, ...]]) -> None:
    for device, is_cuda in [("C++", False), ("CUDA's host side", True)]:
        own = {place: count for place, count in counts.items() if place[0].endswith((".cu", ".cuh")) == is_cuda}
        if own:
            missed = [place for place, count in own.items() if not count]
            print(f"{device}: {len(own) - len(missed)} of {len(own)} {title} ({1 - len(missed) / len(own):.1%})")
            for file in sorted({place[0] for place in missed}):
                print(f"    {file}:", *sorted({place[1] for place in missed if place[0] == file}))


def main(build: str) -> None:
    lines: Counter[tuple[Any, ...]] = Counter()
    branches: Counter[tuple[Any, ...]] = Counter()
    may_throw = set()
    for file, line in records(Path(build)):
        place, counts = (file, line["line_number"]), decisions(line["branches"])
        lines[place] += line["count"]
        branches.update({(*place, index): count for index, count in enumerate(counts)})
        if line["count"] and len(counts) < len(line["branches"]):
            may_throw.add(place)
    # On such a line, a two-way branch that was never reached is taken for the clean-up after an exception. If it is
    # something else, the branch that leads to it is still listed.
    unreached = [
        (*at, i) for *at, i in branches if tuple(at) in may_throw and not branches[*at, i] + branches[*at, i ^ 1]
    ]
    for branch in unreached:
        del branches[branch]
    report("lines", lines)
    report("branches", branches)


if __name__ == "__main__":
    main(*sys.argv[1:])
