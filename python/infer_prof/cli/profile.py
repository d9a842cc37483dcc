"""`infer-prof profile`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "time by component and layer; several runtimes side by side"
EXAMPLES = ("HuggingFaceTB/SmolLM2-135M-Instruct -d 2048", "./model -r native -r torch -r llama.cpp:model=m.gguf")

add_arguments = flags.add_comparison


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.profile import profile

    return profile(args.model, progress=progress, **flags.measuring_of(args))
