"""Plain and drafted decoding of one prompt, in turns."""

import itertools
import time
from collections.abc import Callable

from infer_prof import _core
from infer_prof.reports.draft_schema import DRAFT_STAGES, DraftRepeat, DraftSide

# Laps are collected only this often, as the workers fall asleep meanwhile.
_PASSES_A_COLLECTION = 128


class _Runner:
    """Both sides record laps, so both pay for them."""

    def __init__(self, decoder: _core.Decoder, prompt: list[int]) -> None:
        self.decoder = decoder
        start_s = time.perf_counter()
        self.ids = decoder.prefill([prompt])
        self._prefill_s = time.perf_counter() - start_s
        self._decode_s = 0.0
        self._pass_tokens: list[int] = []
        self._pass_s: list[float] = []
        self._stages_s = dict.fromkeys(DRAFT_STAGES, 0.0)
        decoder.record = True

    def step(self) -> None:
        start_s = time.perf_counter()
        self.ids += self.decoder.step()
        self._decode_s += time.perf_counter() - start_s
        if self.decoder.done or self.decoder.draft_counts["passes"] % _PASSES_A_COLLECTION == 0:
            self._collect()

    def _collect(self) -> None:
        for laps in self.decoder.take_laps():
            self._pass_tokens.append(next(lap["rows"] for lap in laps if lap["component"] == "embedding"))
            self._pass_s.append(sum(lap["seconds"] for lap in laps))
            for lap in laps:
                is_rollback = lap["component"] == "kv_cache" and lap["layer"] is None
                stage = "draft" if lap["component"] == "draft" else "rollback" if is_rollback else "verify"
                self._stages_s[stage] += lap["seconds"]

    def result(self) -> DraftSide:
        counts = self.decoder.draft_counts
        return {
            "prefill_s": self._prefill_s,
            "decode_s": self._decode_s,
            "pass_tokens": self._pass_tokens,
            "pass_s": self._pass_s,
            "stages_s": self._stages_s,
            "drafted": counts["drafted"],
            "accepted": counts["accepted"],
            "emitted": len(self.ids) - 1,
        }


def race(
    decoder: Callable[[bool], _core.Decoder], prompt: list[int], *, drafted_first: bool
) -> tuple[DraftRepeat, list[int]]:
    """`decoder` makes one that drafts or not. Also returns plain decoding's tokens."""
    runners = {drafts: _Runner(decoder(drafts), prompt) for drafts in (drafted_first, not drafted_first)}
    # Whichever is behind takes the next step, so that both meet the same load on the machine at the same depth.
    while running := [runner for runner in runners.values() if not runner.decoder.done]:
        min(running, key=lambda runner: len(runner.ids)).step()
    plain, drafted = runners[False], runners[True]
    pairs = enumerate(itertools.zip_longest(plain.ids, drafted.ids))
    difference = next((index for index, (expected, got) in pairs if expected != got), None)
    return {"plain": plain.result(), "drafted": drafted.result(), "first_difference": difference}, plain.ids
