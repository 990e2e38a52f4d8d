"""Median times in microseconds: the device's own on CUDA, and the wall clock on the CPU."""

import statistics
import time
from collections.abc import Callable

import torch

Action = Callable[[], object]
BUDGET = 200_000  # microseconds; a slow call is repeated only as often as fits


def median_time(device: str, action: Action, repeats: int) -> float:
    warm_up(device, action)
    first = wall_time(device, action)
    repeats = max(1, min(repeats, int(BUDGET / first)))
    if device == "cuda":
        return statistics.median(device_times(action, repeats))
    return statistics.median([first, *(wall_time(device, action) for _ in range(repeats - 1))])


def warm_up(device: str, action: Action) -> None:
    """On the CPU this takes a while: new threads can share a core until the scheduler has spread them out."""
    spent = wall_time(device, action)
    while device == "cpu" and spent < BUDGET:
        spent += wall_time(device, action)


def wall_time(device: str, action: Action) -> float:
    start = time.perf_counter()
    action()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def device_times(action: Action, repeats: int) -> list[float]:
    """For each call, the total duration of its kernels and copies. A marker kernel separates the calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
            action()
            torch.cuda.synchronize()
    events = [e for e in profile.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
    totals: list[float] = []
    for event in sorted(events, key=lambda event: event.start_ns()):
        if "spin_kernel" in event.name():
            totals.append(0)
        elif totals:
            totals[-1] += event.duration_ns() / 1000
    if not any(totals):
        raise RuntimeError("The profiler saw no work on the GPU.")
    return [total for total in totals if total]


def copy_rate(device: str, repeats: int) -> float:
    """Bytes read plus bytes written in a microsecond, by PyTorch's copy of 512 MiB."""
    source = torch.randn(1 << 20, device=device).repeat(128)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_time(device, lambda: target.copy_(source), repeats)
