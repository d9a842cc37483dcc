"""Reads one streamed answer of an OpenAI-style server."""

import re

from infer_prof.runtimes.protocol import DECODE_METRICS, RunFailed
from infer_prof.runtimes.servers import replies, server
from infer_prof.runtimes.servers.endpoint import CutShort, Endpoint, Reads
from infer_prof.runtimes.servers.stream import Stream

_REASONING = ("reasoning", "reasoning_content")
_CHANNELS = ("content", *_REASONING, "refusal", "tool_calls")
_FAILED = re.compile("error|abort|cancel|fail|insufficient|timeout", re.IGNORECASE)
_NO_COUNTS = "The server reports no token counts. Switch on its usage reporting."


class OpenAIAnswer:
    def __init__(self, endpoint: Endpoint, reads: Reads, new_tokens: int) -> None:
        self._endpoint, self._stream = endpoint, Stream(new_tokens)
        self._usage: replies.Usage = {}
        self._timings: replies.Timings = {}
        self._finish: str | None = None
        self._end_s, self._shows_reasoning = 0.0, False
        self.fingerprint: str | None = None
        self._read(reads)

    def _read(self, reads: Reads) -> None:
        endpoint, stream = self._endpoint, self._stream
        for now_s, event in endpoint.events(reads, stream):
            kind, data = event.event.strip().lower(), event.data.strip().encode()
            if kind == "error":
                raise RunFailed(f"{endpoint.url} reported an error: {endpoint.quote(data)}")
            if data == b"[DONE]":
                break
            if data and kind not in ("ping", "heartbeat", "keepalive", "keep-alive"):
                self._add(now_s, endpoint.parse(data, replies.OpenAIChunk))
        if stream.unread.lstrip().startswith(b"{"):
            endpoint.parse(bytes(stream.unread), replies.Anything)
            raise RunFailed(f"{endpoint.url} answered without streaming, so its tokens can't be timed.")
        # Older llama-servers send an error in a field, or a line, that is no part of an event.
        if error := re.search(rb'^(?:error:|(?=\{"error"))(.*)', stream.tail, re.MULTILINE):
            raise RunFailed(f"{endpoint.url} reported an error: {endpoint.quote(error[1])}")
        if self._finish is None:
            raise CutShort(f"The answer of {endpoint.url} was cut short: it has no finish reason. See its log.")
        if _FAILED.search(self._finish):
            reason = endpoint.quote(self._finish.encode(errors="replace"))
            raise RunFailed(f"{endpoint.url} gave up on the answer, with the finish reason {reason}. See its log.")

    def _add(self, now_s: float, chunk: replies.OpenAIChunk) -> None:
        usage, timings = chunk.get("usage", {}), chunk.get("timings", {})
        self._usage, self._timings = usage or self._usage, timings or self._timings
        self.fingerprint = chunk.get("system_fingerprint") or self.fingerprint
        if self._finish is None and chunk.get("choices"):
            choice = chunk["choices"][0]
            delta = choice.get("delta", {})
            text = choice.get("text", "") + "".join(str(delta.get(channel) or "") for channel in _CHANNELS)
            self._shows_reasoning |= any(map(delta.get, _REASONING))
            self._finish, self._end_s = choice.get("finish_reason") or None, now_s
            if text or not (self._finish or "role" in delta):
                self._stream.add(now_s, text, _new_tokens(usage, timings))

    @property
    def counts_cached_tokens(self) -> bool:
        return "cached_tokens" in self._usage.get("prompt_tokens_details", {}) or "cache_n" in self._timings

    def completion(self, prompt: str | list[int]) -> server.Completion:
        usage, timings, stream = self._usage, self._timings, self._stream
        known_tokens = _new_tokens(usage, timings) or (stream.most_tokens if self._finish == "length" else 0)
        tokens = known_tokens or max(stream.carried, 1)
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens") or max(timings.get("cache_n", 0), 0)
        counted = usage.get("prompt_tokens") or (
            timings["prompt_n"] + cached if timings.get("prompt_n", -1) >= 0 else 0
        )
        figures = server.server_figures(
            counted - cached, timings.get("prompt_ms", 0) / 1e3, tokens, timings.get("predicted_ms", 0) / 1e3
        )
        reasoning = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
        arrivals = stream.arrivals(
            self._end_s,
            tokens,
            stopped=self._finish == "stop",
            hidden_tokens=0 if self._shows_reasoning else min(reasoning, tokens - 1),
            server_step_s=figures.get("server_tpot_s"),
        )
        if not known_tokens:
            arrivals.missing.update(dict.fromkeys((*DECODE_METRICS, "output_tok_s"), _NO_COUNTS))
        if not counted and isinstance(prompt, str):
            arrivals.missing["prefill_tok_s"] = _NO_COUNTS
        prompt_tokens = counted or len(prompt.split() if isinstance(prompt, str) else prompt)
        warnings = {} if counted else {"no_usage": f"Its counts are of words and chunks. {_NO_COUNTS}"}
        return server.Completion("", arrivals, prompt_tokens, cached, tokens, figures, warnings)


def _new_tokens(usage: replies.Usage, timings: replies.Timings) -> int:
    return usage.get("completion_tokens") or max(timings.get("predicted_n", 0), 0)
