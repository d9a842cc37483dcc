"""Makes Ctrl-C wait while measurements are summed up, when it would lose them all."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

from infer_prof.reports import Interrupted, Report

P = ParamSpec("P")


@contextmanager
def deferred() -> Iterator[None]:
    """Raises KeyboardInterrupt when the block ends, if a signal would have raised it inside."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if is_main and signal.getsignal(each) is signal.default_int_handler]
    came: list[int] = []
    try:
        for number in numbers:
            signal.signal(number, lambda received, _: came.append(received))
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    if came:
        raise KeyboardInterrupt


def unbroken(finish: Callable[P, Report]) -> Callable[P, Report]:
    """Lets a function complete its report. A Ctrl-C that came meanwhile then raises `Interrupted` with it."""

    @functools.wraps(finish)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Report:
        report = None
        try:
            with deferred():
                report = finish(*args, **kwargs)
        except KeyboardInterrupt:
            if report is None:
                raise
            raise Interrupted(report) from None
        return report

    return wrapper
