"""The signals that ask a command to stop: Ctrl-C, `kill` and a terminal that closes."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def _handled_by(handler: Any, is_replaced: Callable[[object], bool]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {each: signal.signal(each, handler) for each in _STOPS if is_main and is_replaced(signal.getsignal(each))}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def as_ctrl_c() -> AbstractContextManager[None]:
    """One that is ignored stays so, as under nohup."""
    return _handled_by(signal.default_int_handler, lambda own: own not in (signal.SIG_IGN, None))


@contextmanager
def noted() -> Iterator[list[int]]:
    """Those that would have raised KeyboardInterrupt inside the block, as while measurements are summed up or saved."""
    came: list[int] = []
    with _handled_by(lambda number, _: came.append(number), lambda own: own is signal.default_int_handler):
        yield came


@contextmanager
def deferred() -> Iterator[None]:
    with noted() as came:
        yield
    if came:
        raise KeyboardInterrupt
