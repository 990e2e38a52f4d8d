"""Judges seeds in other processes, so that a crash is one more fault."""

import faulthandler
import gc
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

import torch

from tests.random_graphs.comparison import Verdict, judge


def _start():
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk through PyTorch's modules
    gc.set_threshold(100_000)


def verdicts(seeds, jobs, *options):
    own = threading.local()

    def in_a_process(seed):
        own.pool = getattr(own, "pool", None) or ProcessPoolExecutor(1, get_context("spawn"), _start)
        try:
            return own.pool.submit(judge, seed, *options).result()
        except BrokenProcessPool:
            own.pool = None
            return Verdict(["the process died"])

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(in_a_process, seeds)
