"""The fields that we read in servers' replies. `Endpoint.parse` checks them, and drops nulls and all other fields."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import Required, TypedDict

Count = Annotated[int, Field(ge=0, lt=2**53)]
# llama-server gives -1 for what it has not measured.
CountOrUnknown = Annotated[int, Field(ge=-1, lt=2**53)]
# With a limit, pydantic also refuses what is not Unicode, which could be neither sent back nor printed.
Name = Annotated[str, Field(max_length=1000)]
Duration = Annotated[float, Field(allow_inf_nan=False)]


class Anything(TypedDict):
    pass


class ServedModel(TypedDict):
    id: Name


class ServedModels(TypedDict, total=False):
    data: list[ServedModel]


class ModelMeta(TypedDict):
    size: Count


class SizedModel(ServedModel):
    meta: ModelMeta


class SizedModels(TypedDict):
    """As llama-server lists them."""

    data: list[SizedModel]


class Choice(TypedDict, total=False):
    text: str
    delta: dict[str, Any]
    finish_reason: str


class PromptDetails(TypedDict, total=False):
    cached_tokens: Count


class CompletionDetails(TypedDict, total=False):
    reasoning_tokens: Count


class Usage(TypedDict, total=False):
    prompt_tokens: Count
    completion_tokens: Count
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Timings(TypedDict, total=False):
    prompt_n: CountOrUnknown
    cache_n: CountOrUnknown
    predicted_n: CountOrUnknown
    prompt_ms: Duration
    predicted_ms: Duration


class OpenAIChunk(TypedDict, total=False):
    choices: list[Choice]
    usage: Usage
    timings: Timings
    system_fingerprint: Name


class OllamaVersion(TypedDict):
    version: Name


class OllamaDetails(TypedDict, total=False):
    family: str
    quantization_level: Name


class OllamaModel(TypedDict, total=False):
    name: Required[Name]
    size: Count
    size_vram: Count
    context_length: Count
    expires_at: datetime
    remote_host: str
    details: OllamaDetails


class OllamaModels(TypedDict, total=False):
    models: list[OllamaModel]


class OllamaShown(TypedDict, total=False):
    model_info: dict[str, Any]
    details: OllamaDetails


class OllamaChunk(TypedDict, total=False):
    response: str
    thinking: str
    done: bool
    done_reason: str
    prompt_eval_count: Count
    prompt_eval_cached_count: Count
    eval_count: Count
    prompt_eval_duration: Duration
    eval_duration: Duration
    load_duration: Duration
    total_duration: Duration
