"""Runs the command line in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout

from infer_prof import cli


def command(*args):
    """The exit status, and stdout and stderr without their line breaks."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = cli.main([str(arg) for arg in args])
    return status, " ".join(out.getvalue().split()), " ".join(err.getvalue().split())
