"""The signals that ask the command to stop: Ctrl-C, `kill` and a terminal that closes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    may_handle = threading.current_thread() is threading.main_thread()
    # One that is ignored stays so, as under nohup.
    numbers = [number for number in _STOPS if may_handle and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def as_ctrl_c() -> AbstractContextManager[None]:
    return _handled_by(signal.default_int_handler)


def ignored() -> AbstractContextManager[None]:
    return _handled_by(signal.SIG_IGN)
