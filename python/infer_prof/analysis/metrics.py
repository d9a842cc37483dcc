"""The one definition of TTFT, TPOT, ITL, latency and tokens a second."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from infer_prof.record.schema import Repeat

METRICS = ("prefill_tok_s", "decode_tok_s", "output_tok_s", "ttft_s", "tpot_s", "itl_s", "latency_s")
PHASE_METRICS = {"prefill": "ttft_s", "decode": "tpot_s"}
"""Phase -> the time of one of its passes."""
TITLES = {"ttft_s": "TTFT", "tpot_s": "TPOT", "itl_s": "ITL", "latency_s": "latency"}
"""The times, as pages name them."""
PASSES = {"prefill": "the whole prompt", "decode": "one token"}


def samples_of(repeats: Sequence[Repeat], batch: int) -> dict[str, list[float]]:
    """Metric -> one sample a repeat, or for `itl_s` one a gap. Rates count the tokens of the whole batch."""
    samples: dict[str, list[float]] = defaultdict(list, {name: [] for name in METRICS})
    for repeat in repeats:
        arrivals_s, new_tokens = repeat["arrivals_s"], repeat["new_tokens"]
        ttft_s, latency_s = arrivals_s[0], arrivals_s[-1]
        values = {"ttft_s": ttft_s, "latency_s": latency_s, "output_tok_s": batch * new_tokens / latency_s}
        if repeat["prompt_tokens"]:
            values["prefill_tok_s"] = batch * repeat["prompt_tokens"] / ttft_s
        if (decoded := repeat.get("decoded_tokens", new_tokens - 1)) > 0 and latency_s > ttft_s:
            values["tpot_s"] = (latency_s - ttft_s) / decoded
            values["decode_tok_s"] = batch / values["tpot_s"]
        found = {name: [value] for name, value in (repeat["figures"] | values).items()}
        found["itl_s"] = [later - earlier for earlier, later in itertools.pairwise(arrivals_s)]
        for name, own in found.items():
            samples[name] += [] if name in repeat.get("missing", {}) else own
    return dict(samples)


def why_absent(metric: str, repeats: Sequence[Repeat]) -> str:
    if causes := [repeat["missing"][metric] for repeat in repeats if metric in repeat.get("missing", {})]:
        return causes[-1]
    if metric == "prefill_tok_s":
        return "The runtime computed no prompt token: its cache held them all."
    if all(repeat["new_tokens"] < 2 for repeat in repeats):
        return "Only one token was generated, and the prefill picks that one."
    return "All tokens arrived at once."
