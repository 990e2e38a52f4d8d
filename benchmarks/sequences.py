"""Times the ragged operators on four spreads of lengths, and prints a Markdown table.

python -m benchmarks.sequences --device cuda --peers eager compile
python -m benchmarks.sequences --device cpu --peers eager --match softmax

Each cell has our share of the copy rate, and how many times as long the best peer takes.
"""

import math
import re

import torch

from benchmarks.kernel_cases import Source
from benchmarks.kernels import Measurement, measure, parse_options, print_row, start
from benchmarks.sequence_cases import OPERATIONS, SPREADS, WIDTHS, batch_of

AT_COPY_RATE = 0.8
MOST_FOR_SKEW = 1.5


def lead(result: Measurement) -> float:
    return min(filter(math.isfinite, result.peers.values()), default=math.nan) / result.ours


def missed_targets(results: dict[str, Measurement], device: str) -> list[str]:
    """Skew is judged per byte, since tiny sequences have more offsets and more pooled rows."""
    shares = [result.limit / result.ours for result in results.values()]
    met = {
        "copy rate": device != "cuda" or min(shares) >= AT_COPY_RATE,
        "PyTorch": not any(lead(result) < 1 for result in results.values()),
        "skew": results["even"].limit / results["even"].ours <= MOST_FOR_SKEW * min(shares),
    }
    return [target for target, is_met in met.items() if not is_met]


def cell(result: Measurement) -> str:
    return f"{result.limit / result.ours:.0%}" + ("" if math.isnan(lead(result)) else f", {lead(result):.1f}x")


def main() -> None:
    options = parse_options(__doc__, {"cuda": ["eager", "compile"], "cpu": ["eager"]})
    rate = start(options)
    print_row("case", "type", "even: time", *SPREADS, "missed")
    print_row("---", "---", *["--:"] * (1 + len(SPREADS)), "---")
    for dtype in options.types:
        source = Source(options.device, getattr(torch, dtype))
        for operation, make_problem in OPERATIONS.items():
            for width in WIDTHS:
                if not re.search(options.match, name := f"{operation}, width {width}"):
                    continue
                results = {
                    spread: measure(make_problem(source, batch_of(spread, width, options.device), width), rate, options)
                    for spread in SPREADS
                }
                missed = ", ".join(missed_targets(results, options.device))
                print_row(name, dtype, f"{results['even'].ours:.0f}", *map(cell, results.values()), missed)


if __name__ == "__main__":
    main()
