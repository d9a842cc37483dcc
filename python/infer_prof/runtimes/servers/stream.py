"""From the chunks of a streamed answer to the instants at which its tokens arrived.

A chunk may hold no token, one or several, and a proxy may hold chunks back. So a rate counts only tokens that are known
to lie between its two instants, and is missing, with its cause, where that is not known.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from infer_prof.runtimes.protocol import DECODE_METRICS

LEAST_STEP_S = 250e-6
"""No hardware decodes one sequence faster, so chunks that are closer together were sent or held back together."""
MOST_PREFILL_TOK_S = 2e6
"""Beyond any one request on any hardware."""
# The errors that a rate may have from tokens that can't be placed, and from those that came before the first instant.
_DECODE_ERROR, _PREFILL_ERROR = 0.02, 0.05
# A server's clock and ours differ by the jitter of two chunks.
_SERVER_SHARE = 0.9
_TAIL_BYTES = 4096
_BUFFERED = "The tokens arrived in a burst, and not as they were made. Turn off buffering in the server and any proxy."
UNCOUNTED = (
    "The server counts more tokens than it sent chunks, and does not say how many each held. Have it stream every "
    "token, as with vLLM's --stream-interval 1 or without hidden reasoning."
)
_LATE = "The first chunk came only after further tokens had been made, so its time is not the prefill's."
_EARLY = "The first chunk came sooner than a pass over the prompt could end, so it was not the model's."


class Chunk(NamedTuple):
    at_s: float
    text: str
    running: int
    """The server's running count of tokens, or 0."""


class Arrivals(NamedTuple):
    times_s: list[float]
    decoded_tokens: int
    """Those that arrived after the first instant."""
    missing: dict[str, str]


@dataclass
class Stream:
    most_tokens: int
    chunks: list[Chunk] = field(default_factory=list)
    progress_s: float = 0.0
    """When a token last came. Heartbeats don't count."""
    carried: int = 0
    received_s: float = 0.0
    unread: bytearray = field(default_factory=bytearray)
    """What has come since the last whole message."""
    tail: bytes = b""

    def receive(self, at_s: float, data: bytes) -> None:
        self.received_s, self.tail = at_s, (self.tail + data)[-_TAIL_BYTES:]
        self.unread += data

    def add(self, at_s: float, text: str, count: int = 0) -> None:
        if text or count > (self.chunks[-1].running if self.chunks else 0):
            self.progress_s, self.carried = at_s, self.carried + 1
        elif len(self.chunks) - self.carried > self.most_tokens:
            return
        self.chunks.append(Chunk(at_s, text, count))

    def arrivals(
        self, end_s: float, tokens: int, *, stopped: bool, hidden_tokens: int = 0, server_step_s: float | None = None
    ) -> Arrivals:
        """`end_s` is when the answer was said to be over. `hidden_tokens` came first, and were not streamed."""
        times_s, counts, doubt = self._by_count(end_s, tokens) or self._by_chunk(end_s, tokens, stopped, hidden_tokens)
        if tokens == 1:
            return Arrivals(times_s[:1], 0, {})
        is_apart = [later - earlier >= LEAST_STEP_S for earlier, later in itertools.pairwise(times_s)]
        first_count = counts[is_apart.index(True)] if True in is_apart else tokens
        decoded, span_s = tokens - first_count, times_s[-1] - times_s[0]
        step_s = span_s / max(decoded, 1)
        # One gap in a burst may be no more than a moment in which we were not running.
        is_buffered = not decoded or step_s < LEAST_STEP_S or (sum(is_apart) == 1 and len(is_apart) > 2)
        if server_step_s is None:
            late_s = math.inf if is_buffered else (first_count - 1 + doubt) * span_s / max(decoded - doubt, 1)
        else:
            is_buffered |= step_s < _SERVER_SHARE * server_step_s
            late_s = server_step_s * (tokens - 1) - span_s
            doubt = 0 if late_s < server_step_s / 2 else doubt

        missing = {}
        if is_buffered:
            missing = dict.fromkeys((*DECODE_METRICS, "itl_s"), _BUFFERED)
        elif doubt > _DECODE_ERROR * decoded:
            missing = dict.fromkeys(DECODE_METRICS, UNCOUNTED)
        elif times_s[0] < step_s / 2:
            missing["prefill_tok_s"] = _EARLY
        if late_s > _PREFILL_ERROR * times_s[0]:
            missing["prefill_tok_s"] = missing.get("tpot_s", _LATE)
        return Arrivals(times_s, decoded, missing)

    def _by_count(self, end_s: float, tokens: int) -> tuple[list[float], list[int], int] | None:
        """The instants, the tokens that had arrived by each, and how many more may have. It needs a running count."""
        counts = [chunk.running for chunk in self.chunks if chunk.text]
        if len(counts) < 2 or not 0 < counts[0] < counts[-1] <= tokens or 0 in counts:
            return None
        firsts = {chunk.running: chunk.at_s for chunk in reversed(self.chunks) if 0 < chunk.running <= tokens}
        firsts.setdefault(tokens, end_s)
        return sorted(firsts.values()), sorted(firsts), 0

    def _by_chunk(self, end_s: float, tokens: int, stopped: bool, hidden: int) -> tuple[list[float], list[int], int]:
        streamed, carrying = tokens - hidden, [chunk for chunk in self.chunks if chunk.text]
        # Some servers keep the line alive with white space.
        while len(carrying) > max(streamed, 1) and carrying[0].text.isspace():
            del carrying[0]
        # An empty chunk is a special token if the count needs just those, but never one that starts the clock.
        if carrying and len(every := self.chunks[self.chunks.index(carrying[0]) :]) == streamed:
            carrying = every
        times_s = [chunk.at_s for chunk in carrying]
        # A token without text, such as the stop token, may get no chunk. It had arrived by the end.
        if len(times_s) < streamed or not times_s:
            times_s = [*times_s, end_s] if stopped or len(times_s) < 2 else [*times_s[:-1], end_s]
        counts = [min(hidden + index + 1, tokens) for index in range(len(times_s))]
        return times_s, counts, max(streamed - len(times_s), 0)
