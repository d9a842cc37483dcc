"""Any server that streams OpenAI-style completions: vLLM, llama-server, SGLang and others."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from infer_prof.errors import InferProfError
from infer_prof.models import Source
from infer_prof.runtimes import prompts
from infer_prof.runtimes.protocol import Facts, Request, RunFailed, Sample, Setup, Unavailable, Workload
from infer_prof.runtimes.refusals import require_stored_weights
from infer_prof.runtimes.servers import replies, server
from infer_prof.runtimes.servers.endpoint import Endpoint, Reads, Refused
from infer_prof.runtimes.servers.openai_answer import OpenAIAnswer

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
# A server may refuse any one of these. Of two with one name, the first that it takes is sent.
_WISHES: tuple[tuple[str, Any], ...] = (
    ("temperature", 0),
    ("stream_options", {"include_usage": True, "continuous_usage_stats": True}),
    ("stream_options", {"include_usage": True}),
    ("ignore_eos", True),
    ("cache_prompt", False),
    ("timings_per_token", True),
)
_BAD_REQUEST = (400, 422)
# Of a prompt: so many tokens from a cache change the prefill rate by less than the noise.
_TEMPLATE_SHARE = 0.05
# More than BOS and a stray space token can explain.
_TEMPLATE_TOKENS = 3


@dataclass(frozen=True)
class OpenAIOptions:
    url: str | None = None
    model: str | None = None
    api: Literal["completions", "chat"] = "completions"
    ids: bool | None = None
    key_env: str = "OPENAI_API_KEY"
    timeout: server.Timeout = server.DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        if not (self.url or os.environ.get("OPENAI_BASE_URL")):
            raise InferProfError("openai needs the server's address, as in openai:url=http://127.0.0.1:8000/v1.")
        if self.ids and self.api == "chat":
            raise InferProfError("The chat API takes no token ids. Leave out ids or api.")
        # The value is not repeated: it may be the key itself, given by mistake.
        if self.key_env != OpenAIOptions.key_env and not (self.key_env.isprintable() and os.environ.get(self.key_env)):
            raise InferProfError("openai key_env must be the name of an environment variable that holds the key.")


class OpenAIRuntime(server.ServerRuntime[OpenAIOptions]):
    name = "openai"
    options_type = OpenAIOptions

    def __init__(self, options: OpenAIOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        key = os.environ.get(options.key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InferProfError(f"{options.key_env} holds characters that no key has. Set it again.")
        self.endpoint = Endpoint(
            options.url or os.environ["OPENAI_BASE_URL"],
            options.timeout,
            remedy="Start the server, or correct the option url.",
            key=key or None,
        )
        self.address = self.endpoint.address
        if options.model is None:
            require_stored_weights(self.name, setup, None)
        self._model = options.model or self._served_model()
        self._limit_field = _LIMIT_FIELDS[0]
        self._fields: dict[str, Any] = {}
        self._vocabulary: Source | None = None
        """MODEL, if the server takes its ids."""
        self._version: str | None = None

    def _served_model(self) -> str:
        served = [model["id"] for model in self.endpoint.ask("/models", replies.ServedModels).get("data", [])]
        wanted = (self.setup.model or "").removeprefix("ollama:")
        if wanted in served:
            return wanted
        if len(served) == 1:
            return served[0]
        raise Unavailable(f"Choose one of the server's models with the option model: {', '.join(served) or 'none'}.")

    def memory_bytes(self) -> int:
        return 0

    def load(self) -> None:
        """Finds out which request fields the server takes, which also makes it load the model."""
        if self._refusal(_LIMIT_FIELDS[0], dict(reversed(_WISHES))):
            self._negotiate()
        if self.options.ids is not False and self.options.api == "completions":
            self._vocabulary = self._accepted_vocabulary()

    def _refusal(self, limit_field: str, fields: dict[str, Any]) -> Refused | None:
        """If there is none, these are the fields of every later request."""
        before, self._limit_field, self._fields = (self._limit_field, self._fields), limit_field, fields
        try:
            self.complete(prompts.random_words(1, 1), 1)
        except Refused as error:
            if error.status not in _BAD_REQUEST:
                raise self._with_remedy(error) from None
            self._limit_field, self._fields = before
            return error
        return None

    def _negotiate(self) -> None:
        if (refusal := self._refusal(_LIMIT_FIELDS[0], {})) and self._refusal(_LIMIT_FIELDS[1], {}):
            raise refusal
        for name, value in _WISHES:
            if name not in self._fields:
                self._refusal(self._limit_field, self._fields | {name: value})

    def _with_remedy(self, error: Refused) -> RunFailed:
        if error.status in (401, 403):
            return RunFailed(f"{error} Put a valid key in {self.options.key_env}.")
        if error.status == 404:
            return RunFailed(f"{error} Check the options model and url, which usually ends in /v1, or try api=chat.")
        return error

    def _accepted_vocabulary(self) -> Source | None:
        """Ids give exact counts. Unless they are asked for, they are not worth a download."""
        reason = "MODEL is not given"
        try:
            source = self._source_of(None)
            if source is not None and (self.options.ids or source.weights_cached()):
                self.complete([source.vocab_size - 1, source.bos_id or 0], 1)
                return source
        except (InferProfError, RunFailed) as error:
            reason = str(error)
        if self.options.ids:
            raise Unavailable(f"Can't send token ids: {reason.rstrip('.')}. Leave out the option ids to send text.")
        return None

    def prepare(self, workload: Workload) -> None:
        self.check(workload)
        if self._vocabulary is None:
            self.calibrate()

    def run(self, request: Request) -> Sample:
        source = self._vocabulary
        if source is None or request.text is not None:
            return super().run(request)
        ids = prompts.token_ids(request, source.vocab_size, source.bos_id, lambda _: []).timed[0]
        return self.complete(ids, request.workload.new_tokens).sample()

    def weight_bytes(self) -> int | None:
        with suppress(RunFailed, Unavailable, KeyError):
            served = self.endpoint.ask("/models", replies.SizedModels)["data"]
            return {model["id"]: model["meta"]["size"] for model in served}[self._model] or None
        return None

    def allow_cache(self) -> None:
        self._fields.pop("cache_prompt", None)

    def call(self, prompt: str | list[int], new_tokens: int) -> tuple[str, dict[str, Any]]:
        body = {"model": self._model, self._limit_field: new_tokens, "stream": True, **self._fields}
        if self.options.api == "chat":
            return "/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]}
        return "/completions", body | {"prompt": prompt}

    def read(self, prompt: str | list[int], new_tokens: int, reads: Reads) -> server.Completion:
        answer = OpenAIAnswer(self.endpoint, reads, new_tokens)
        self._version = answer.fingerprint or self._version
        completion = answer.completion(prompt)
        may_be_cached = self.added_tokens > max(_TEMPLATE_TOKENS, _TEMPLATE_SHARE * completion.prompt_tokens)
        if may_be_cached and not answer.counts_cached_tokens:
            completion.arrivals.missing["prefill_tok_s"] = (
                f"The server wraps each prompt in about {self.added_tokens:.0f} tokens, and does not say whether it "
                f"computed them. Use -p {math.ceil(self.added_tokens / _TEMPLATE_SHARE / 100) * 100 + 100} or more."
            )
        return completion

    def facts(self) -> Facts:
        return Facts(
            version=self._version,
            device=None,
            weights=None,
            threads=None,
            settings={
                "url": self.endpoint.url,
                "api": self.options.api,
                "ids": self._vocabulary is not None,
                "limit_field": self._limit_field,
                "request_fields": self._fields,
            },
            model={"name": self._model},
        )

    def close(self) -> None:
        self.endpoint.close()


RUNTIME = OpenAIRuntime
