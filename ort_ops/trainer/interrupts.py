"""Keeps Ctrl-C from landing in the middle of a change to the state."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handled_by(handler: Callable[..., object]) -> Iterator[None]:
    """Send Ctrl-C to this function, unless the program has a handler of its own."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def postponed() -> Iterator[None]:
    noted: list[object] = []
    with handled_by(lambda number, _: noted.append(number)):
        yield
    if noted:
        raise KeyboardInterrupt
