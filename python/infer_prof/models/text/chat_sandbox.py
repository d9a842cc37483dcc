"""The script that `chat.py` runs: one JSON request in, one JSON reply out. To start quickly, it imports only Jinja."""

import json
import re
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# transformers' own tag, which marks the assistant's text for training and adds nothing to the output.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_MAX_ADDED_CHARACTERS = 1 << 20
_MAX_FAULT_CHARACTERS = 300


def _limit(cpu_seconds: int, memory_bytes: int) -> None:
    if sys.platform != "win32":
        import resource

        for kind, limit in ((resource.RLIMIT_CPU, cpu_seconds), (resource.RLIMIT_DATA, memory_bytes)):
            with suppress(ValueError, OSError):  # A lower limit holds already.
                resource.setrlimit(kind, (limit, limit))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, variables: dict[str, Any], now: datetime) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    text = environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", template)).render(
        add_generation_prompt=True,
        tools=None,
        documents=None,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: now.strftime(pattern),
        **variables,
    )
    if len(text) > 2 * len(json.dumps(variables)) + _MAX_ADDED_CHARACTERS:
        raise TemplateError(f"it wrote {len(text)} characters, far more than the messages hold")
    return text


def main() -> None:
    request = json.load(sys.stdin)
    _limit(request["cpu_seconds"], request["memory_bytes"])
    try:
        reply = {"text": _render(request["template"], request["variables"], datetime.fromisoformat(request["now"]))}
    except MemoryError:
        reply = {"fault": f"it needs more than {request['memory_bytes'] >> 20} MiB of memory"}
    except Exception as error:  # A template can raise whatever a Python expression can.
        reply = {"fault": str(error)[:_MAX_FAULT_CHARACTERS]}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
