"""Times LoRA steps on a language model, ours and PEFT's, and exits with 1 if a target is missed.

On CUDA the model is a seeded Llama of 1.2 billion weights, and on the CPU SmolLM2-135M. It needs onnxruntime-genai.

python -m benchmarks.language --device cuda
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.language_workers import OURS
from benchmarks.step_workers import answer, start

Figures = dict[str, dict[str, Any]]  # by contender


def measure(folder: Path, device: str, threads: int) -> Figures:
    """On a GPU, those that are slow to prepare do so at once. Each is timed while the others wait."""
    own = [who for who, (files, _) in OURS.items() if device in files]
    has_liger = importlib.util.find_spec("liger_kernel") is not None
    peers = ["compiled", *["liger"] * has_liger, "eager"] if device == "cuda" else ["eager"]
    with ExitStack() as stack:

        def worker(who: str) -> subprocess.Popen[str]:
            process = stack.enter_context(start("benchmarks.language_workers", who, folder, device, threads))
            stack.callback(process.kill)
            return process

        if not (folder / "peft").exists():
            worker("save").wait()
        builders = [worker(each) for each in {OURS[who][0][device] for who in own} if not (folder / each).exists()]
        workers = {who: worker(who) for who in peers}
        for builder in builders:
            builder.wait()
        workers = {who: worker(who) for who in own} | workers
        found = {}
        for who, process in [pair for pair in workers.items() if answer(pair[1])]:
            print(file=process.stdin, flush=True)
            found[who] = json.loads(answer(process) or "null")
            print(who, json.dumps(found[who]), file=sys.stderr, flush=True)
            process.kill()
    if failed := [who for who in workers if not found.get(who) and who != "liger"]:
        sys.exit(f"These contenders failed: {', '.join(failed)}.")
    return {who: figures for who, figures in found.items() if figures}


def misses(found: Figures, device: str) -> list[str]:
    ours, quantised, eager = found["ours"], found["ours, 4 bits"], found["eager"]
    met = {
        "PEFT's losses": np.allclose(ours["losses"], eager["losses"], rtol=2e-3 if device == "cuda" else 1e-4),
        "1.5 times eager's speed": eager["ms"] >= 1.5 * ours["ms"],
    }
    if device == "cuda":
        met["level with compiled"] = ours["ms"] <= found["compiled"]["ms"]
        met["half of eager's memory"] = ours["bytes"] <= eager["bytes"] / 2
        met["under 6 GB at 4 bits, recomputing"] = found["ours, 4 bits, recomputing"]["bytes"] < 6e9
    else:
        met["1.2 times eager's speed at 4 bits"] = eager["ms"] >= 1.2 * quantised["ms"]
        met["less memory than eager"] = max(ours["bytes"], quantised["bytes"]) < eager["bytes"]
    return [target for target, is_met in met.items() if not is_met]


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--exports", help="a folder that keeps the models for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = measure(Path(options.exports or scratch), options.device, options.threads)
    print("| contender | ms | against eager | GB | first step s |\n|---|---|---|---|---|")
    for who, each in found.items():
        speed = found["eager"]["ms"] / each["ms"]
        print(
            f"| {who} | {each['ms']:.0f} | {speed:.2f} | {each['bytes'] / 1e9:.2f} | {each['first_step_seconds']:.0f} |"
        )
    for target in (missed := misses(found, options.device)):
        print(f"Missed: {target}.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
