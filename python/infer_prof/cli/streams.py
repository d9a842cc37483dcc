"""Writing to a stdout or a stderr that may be closed or full."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from infer_prof.errors import InferProfError


def _abandon(stream: TextIO) -> None:
    """Python flushes both streams once more as it exits, and would report the failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def writing_notes() -> Iterator[None]:
    """That nobody reads stderr is no reason to stop measuring."""
    try:
        yield
    except OSError:
        _abandon(sys.stderr)


def tell(line: str) -> None:
    if sys.stderr is not None:
        with writing_notes():
            print(line, file=sys.stderr, flush=True)


@contextmanager
def writing_results() -> Iterator[None]:
    """Raises `BrokenPipeError` if the reader of stdout has gone, and `InferProfError` for any other failure."""
    try:
        try:
            yield
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except OSError as error:
        _abandon(sys.stdout)
        # Windows reports a closed pipe as an invalid argument.
        if isinstance(error, BrokenPipeError) or error.errno == errno.EINVAL:
            raise BrokenPipeError from None
        raise InferProfError(f"Can't write to stdout: {error.strerror}. Send it somewhere else.") from None
