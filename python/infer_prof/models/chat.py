"""Renders a model's chat template. The template is a stranger's code, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infer_prof.errors import ModelError

# transformers' own tag, which marks the assistant's text for training and adds nothing to the output.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str]) -> str:
    """The text of a conversation, up to where the model's reply begins."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", template)).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            **named_tokens,
        )
    except Exception as error:  # A template can raise whatever a Python expression can.
        raise ModelError(
            f"The model's chat template failed: {error}. Check the messages, or write the prompt out and use encode()."
        ) from error
