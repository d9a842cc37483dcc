"""Renders a model's chat template.

The template is a stranger's code. Jinja's sandbox keeps it from files and from Python, but not from looping for ever
or filling the memory, so it runs in a process of its own: `chat_sandbox.py`.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from infer_prof.errors import InferProfError, ModelError

CPU_SECONDS = 5
MEMORY_BYTES = 512 << 20
# For systems without limits on CPU time. It allows for a busy machine.
_WALL_SECONDS = 60
_BOOTSTRAP = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise InferProfError(f"A chat's messages hold text, numbers, lists and dicts, not {type(value).__name__}.")


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str], now: datetime | None = None
) -> str:
    """The text of a conversation, up to where the model's reply begins. Some templates print the date, `now`."""
    request = {
        "template": template,
        "variables": {**named_tokens, "messages": list(messages)},
        "now": (now or datetime.now()).isoformat(),
        "cpu_seconds": CPU_SECONDS,
        "memory_bytes": MEMORY_BYTES,
    }
    script = Path(__file__).with_name("chat_sandbox.py")
    command = [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, str(script), *map(str, sys.path)]
    line = json.dumps(request, default=_plain).encode()
    try:
        done = subprocess.run(command, input=line, capture_output=True, timeout=_WALL_SECONDS, check=True)
    except (subprocess.SubprocessError, OSError) as error:
        last_words = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()[-1:]
        ran_out = f"it was stopped, as it may take {CPU_SECONDS} s and {MEMORY_BYTES >> 20} MiB at most"
        reply = {"fault": error if isinstance(error, OSError) else "".join(last_words) or ran_out}
    else:
        reply = json.loads(done.stdout)
    if "fault" in reply:
        raise ModelError(
            f"The model's chat template failed: {reply['fault']}. "
            "Check the messages, or write the prompt out and use encode()."
        )
    return str(reply["text"])
