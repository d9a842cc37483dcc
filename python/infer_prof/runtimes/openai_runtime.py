"""Any server that streams OpenAI-style completions: vLLM, llama-server, SGLang and others."""

import itertools
import os
from dataclasses import dataclass
from typing import Any, Literal

from infer_prof.errors import InferProfError
from infer_prof.models import Source, resolve
from infer_prof.runtimes import prompts, replies, server
from infer_prof.runtimes.endpoint import CutShort, Endpoint, Refused
from infer_prof.runtimes.protocol import Facts, Request, RunFailed, Sample, Setup, Stopwatch, Unavailable, Workload
from infer_prof.runtimes.refusals import require_stored_weights

_USAGE = {"stream_options": {"include_usage": True}}
# Tried in turn, because a strict server refuses fields that it doesn't know.
_EXTENSIONS: tuple[dict[str, Any], ...] = (_USAGE | {"ignore_eos": True, "cache_prompt": False}, _USAGE, {})
_BAD_REQUEST = (400, 422)
_CHAT_CHANNELS = ("content", "reasoning", "reasoning_content", "refusal", "tool_calls")
# More than BOS and a stray space token can explain.
_TEMPLATE_TOKENS = 3


@dataclass(frozen=True)
class OpenAIOptions:
    url: str | None = None
    model: str | None = None
    api: Literal["completions", "chat"] = "completions"
    ids: bool | None = None
    key_env: str = "OPENAI_API_KEY"
    timeout: float = server.DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        server.check_timeout("openai", self.timeout)
        if not (self.url or os.environ.get("OPENAI_BASE_URL")):
            raise InferProfError("openai needs the server's address, as in openai:url=http://127.0.0.1:8000/v1.")
        if self.ids and self.api == "chat":
            raise InferProfError("The chat API takes no token ids. Leave out ids or api.")
        # The value is not repeated: it may be the key itself, given by mistake.
        if self.key_env != OpenAIOptions.key_env and not (self.key_env.isprintable() and os.environ.get(self.key_env)):
            raise InferProfError("openai key_env must be the name of an environment variable that holds the key.")


def _holds_token(choice: replies.Choice) -> bool:
    if "delta" in choice or "text" not in choice:
        return any(choice.get("delta", {}).get(channel) for channel in _CHAT_CHANNELS)
    # A special token has no text. Only the closing chunk is empty without being a token.
    return bool(choice.get("text")) or not choice.get("finish_reason")


class OpenAIRuntime(server.ServerRuntime[OpenAIOptions]):
    name = "openai"
    options_type = OpenAIOptions

    def __init__(self, options: OpenAIOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        key = os.environ.get(options.key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InferProfError(f"{options.key_env} holds characters that no key has. Set it again.")
        self._endpoint = Endpoint(
            options.url or os.environ["OPENAI_BASE_URL"],
            options.timeout,
            remedy="Start the server, or correct the option url.",
            key=key or None,
        )
        self.address = self._endpoint.address
        if options.model is None:
            require_stored_weights(self.name, setup, None)
        self._model = options.model or self._served_model()
        self._extensions = _EXTENSIONS[0]
        self._vocabulary: Source | None = None
        """MODEL, if the server takes its ids."""
        self._version: str | None = None

    def _served_model(self) -> str:
        served = [model["id"] for model in self._endpoint.ask("/models", replies.ServedModels).get("data", [])]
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
        for self._extensions in _EXTENSIONS:
            try:
                self.complete(prompts.random_words(1, 1), 1)
                break
            except Refused as error:
                if error.status not in _BAD_REQUEST or not self._extensions:
                    raise self._with_remedy(error) from None
        if self.options.ids is not False and self.options.api == "completions":
            self._vocabulary = self._accepted_vocabulary()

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
            source = resolve(self.setup.model) if self.setup.model else None
            if source is not None and (self.options.ids or source.weights_cached()):
                self._stream([source.vocab_size - 1, source.bos_id or 0], 1)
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
            sample = super().run(request)
        else:
            ids = prompts.token_ids(request, source.vocab_size, source.bos_id, lambda _: []).timed[0]
            sample = self._stream(ids, request.workload.new_tokens).sample()
        if self.added_tokens > _TEMPLATE_TOKENS:
            sample.warnings["server_template"] = (
                f"The server wraps each prompt in about {self.added_tokens:.0f} tokens, which it may take from its "
                "cache. That flatters its prefill: use a long prompt."
            )
        return sample

    def complete(self, text: str, new_tokens: int) -> server.Completion:
        return self._stream(text, new_tokens)

    def _stream(self, prompt: str | list[int], new_tokens: int) -> server.Completion:
        body = {"model": self._model, "max_tokens": new_tokens, "temperature": 0, "stream": True, **self._extensions}
        if self.options.api == "chat":
            path, body["messages"] = "/chat/completions", [{"role": "user", "content": prompt}]
        else:
            path, body["prompt"] = "/completions", prompt
        usage: replies.Usage = {}
        timings: replies.Timings = {}
        finish, end_s, watch = None, 0.0, Stopwatch()
        for line in self._endpoint.lines(path, body, new_tokens):
            now_s = watch.elapsed_s()
            field, _, data = line.partition(b":")
            if line.startswith(b"{"):
                self._endpoint.parse(line, replies.Anything)
                raise RunFailed(f"{self._endpoint.url} answered without streaming, so its tokens can't be timed.")
            if field == b"error":
                raise RunFailed(f"{self._endpoint.url} reported an error: {self._endpoint.quote(data)}")
            if field != b"data" or data.strip() == b"[DONE]":
                continue
            chunk = self._endpoint.parse(data, replies.OpenAIChunk)
            usage, timings = chunk.get("usage") or usage, chunk.get("timings") or timings
            self._version = chunk.get("system_fingerprint") or self._version
            for choice in itertools.islice(chunk.get("choices") or [], 1 if finish is None else 0):
                if _holds_token(choice):
                    watch.arrivals_s.append(now_s)
                finish, end_s = choice.get("finish_reason") or None, now_s
        if finish is None:
            raise CutShort(f"The answer of {self._endpoint.url} was cut short: it has no finish reason. See its log.")

        tokens = usage.get("completion_tokens") or max(timings.get("predicted_n", 0), 0)
        tokens = tokens or (new_tokens if finish == "length" else max(len(watch.arrivals_s), 1))
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens") or max(timings.get("cache_n", 0), 0)
        counted = usage.get("prompt_tokens") or (
            timings["prompt_n"] + cached if timings.get("prompt_n", -1) >= 0 else 0
        )
        completion = server.Completion(
            text="",
            arrivals_s=server.token_arrivals_s(watch.arrivals_s, end_s, tokens, finish == "stop"),
            prompt_tokens=counted or len(prompt.split() if isinstance(prompt, str) else prompt),
            cached_tokens=cached,
            new_tokens=tokens,
            figures=server.server_figures(
                counted - cached, timings.get("prompt_ms", 0) / 1e3, tokens, timings.get("predicted_ms", 0) / 1e3
            ),
        )
        if not counted:
            completion.warnings["no_usage"] = (
                "The server reports no token counts, so they are estimates. Switch on its usage reporting."
            )
        return completion

    def facts(self) -> Facts:
        return Facts(
            version=self._version,
            device=None,
            weights=None,
            threads=None,
            settings={
                "url": self._endpoint.url,
                "api": self.options.api,
                "ids": self._vocabulary is not None,
                "extensions": sorted(self._extensions),
            },
            model={"name": self._model},
        )

    def close(self) -> None:
        self._endpoint.close()


RUNTIME = OpenAIRuntime
