"""The mask as a logits processor for transformers' `generate`."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import numpy as np

from infer_prof.engine.masking.arrays import Ints
from infer_prof.engine.masking.automaton import AMPLE, Automaton
from infer_prof.errors import BudgetWarning, InferProfError
from infer_prof.options import whole

try:
    import torch
    from transformers import LogitsProcessor
except ImportError as error:
    raise InferProfError(f"MaskLogitsProcessor needs {error.name}: pip install 'infer-prof[torch]'.") from error


class _Place(NamedTuple):
    state: int
    remaining: int
    overrides: int = 0
    has_ended: bool = False


class MaskLogitsProcessor(LogitsProcessor):
    """Makes every row complete within `budget` new tokens, after which it allows only the automaton's stop ids.

    Give `generate` a `max_new_tokens` of at least `budget`. It serves greedy decoding, sampling and beam search, on the
    logits' own device and in their own type, and one `generate` call after another.

    `budget_overrides` has a count for each row of the latest step: the tokens so far at which the budget ruled out the
    likeliest valid one.
    """

    def __init__(self, automaton: Automaton, budget: int) -> None:
        if not isinstance(automaton, Automaton):
            raise InferProfError(f"Expected an infer_prof.Automaton, not {type(automaton).__name__}.")
        self._automaton = automaton
        self._start = _Place(0, whole("The budget", budget, 0, 2**31 - 1))
        automaton._core.check_budget(self._start.remaining)
        if not automaton.stop_ids:
            raise InferProfError(
                "The automaton has no stop id to end a row with. Build it with stop_ids=[eos_token_id]."
            )
        self.reset()

    def reset(self) -> None:
        """Takes the next call as a new prompt. That is needed only if the prompt is the last call's own output."""
        self._last: Ints = np.empty((0, 0), np.int64)
        self._prompt_length = 0
        self.budget_overrides: list[int] = []
        # Beam search reorders its rows, so a row is known by what it has generated.
        self._places: dict[bytes, _Place] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        vocab_size = self._automaton.vocab_size
        if input_ids.ndim != 2 or scores.ndim != 2 or len(scores) != len(input_ids) or scores.shape[1] < vocab_size:
            raise InferProfError(
                f"Expected ids [batch, length] and logits [batch, {vocab_size} or more], not {list(input_ids.shape)} "
                f"and {list(scores.shape)}. Build the automaton with the model's vocab_size."
            )
        if not scores.is_floating_point():
            raise InferProfError(f"The logits must be floats, not {scores.dtype}.")
        ids = np.array(input_ids.cpu().numpy(), np.int64)
        places = self._follow(ids)
        states, remaining, overrides, has_ended = np.array(places, np.int64).reshape(-1, 4).T.copy()
        masked = self._masked(scores, states, remaining)
        if has_ended.any():
            ended = np.ix_(np.flatnonzero(has_ended), np.array(self._automaton.stop_ids))
            masked[ended] = scores.detach()[ended]
        best = masked.amax(dim=1)
        if (best == -math.inf).any():
            raise InferProfError(
                "Another logits processor has forbidden every token that the mask allows. Leave out settings such as "
                "min_new_tokens, no_repeat_ngram_size and bad_words_ids."
            )
        if (overridden := self._overridden(scores, best, states, remaining)).any() and not overrides.any():
            message = f"The budget of {self._start.remaining} tokens ruled out the model's choice."
            warnings.warn(f"{message} The output is valid, but may be wrong: see budget_overrides.", BudgetWarning, 2)
        self.budget_overrides = (overrides + overridden).tolist()
        rows = zip(ids[:, self._prompt_length :], places, self.budget_overrides, strict=True)
        self._places = {row.tobytes(): place._replace(overrides=count) for row, place, count in rows}
        return masked

    def _overridden(self, scores: torch.Tensor, best: torch.Tensor, states: Ints, remaining: Ints) -> Ints:
        """1 for a row that would have had a better token without the budget."""
        look_up, ample, found = self._automaton._core.look_up, AMPLE.repeat(len(states)), np.zeros_like(states)
        if len(rows := np.flatnonzero((look_up(states, remaining) != look_up(states, ample)) & (remaining > 0))):
            found[rows] = (self._masked(scores[rows], states[rows], ample[rows]).amax(dim=1) > best[rows]).cpu().numpy()
        return found

    def _follow(self, ids: Ints) -> list[_Place]:
        start, last = self._prompt_length, self._last
        is_same_prompt = len(ids) == len(last) and ids.shape[1] > start and (ids[:, :start] == last[:, :start]).all()
        before = [self._places.get(row[start:-1].tobytes()) for row in ids] if is_same_prompt else [None]
        if all(before):
            places = [self._after(place, row[-1:]) for place, row in zip(filter(None, before), ids, strict=True)]
        elif is_same_prompt and self._is_rollback(ids):
            raise InferProfError(
                "The ids went back to an earlier step, as in assisted generation, which the mask does not support. "
                "Generate without it. If this is a new prompt, call reset() first."
            )
        else:
            start, places = ids.shape[1], [self._start] * len(ids)
        self._last, self._prompt_length = ids, start
        return places

    def _after(self, place: _Place, token: Ints) -> _Place:
        """What is no allowed edge ends the row: a stop id, padding, or the filler of a beam that has no score."""
        try:
            state = self._automaton._core.advance(np.array([place.state]), token, np.array([place.remaining]))
        except InferProfError:
            return _Place(0, 0, place.overrides, has_ended=True)
        return _Place(int(state[0]), place.remaining - 1, place.overrides)

    def _is_rollback(self, ids: Ints) -> bool:
        """Whether the ids are an earlier step's and one more token, all of which the mask allowed."""
        known = ids.shape[1] - 1
        if len(ids) != 1 or not np.array_equal(ids[0, :known], self._last[0, :known]):
            return False
        place = self._start
        for index in range(self._prompt_length, known + 1):
            is_complete = place.has_ended or self._automaton.reaches([place.state], [0])[0]
            is_stop = is_complete and ids[0, index] in self._automaton.stop_ids
            if (place := self._after(place, ids[0, index : index + 1])).has_ended and not is_stop:
                return False
        return True

    def _masked(self, scores: torch.Tensor, states: Ints, remaining: Ints) -> torch.Tensor:
        """A new tensor, since `generate` may hand out the given one as the raw logits."""
        automaton = self._automaton
        masked = scores.detach().clone(memory_format=torch.contiguous_format)
        known = masked[:, : automaton.vocab_size]
        if masked.device.type == "cpu" and masked.dtype == torch.float32:
            automaton.apply(known.numpy(), states, remaining)
        else:
            # One bit a token crosses to the device, and is unpacked there.
            bits = torch.from_numpy(automaton._core.allowed(states, remaining, automaton.stop_ids)).to(masked.device)
            places = 1 << torch.arange(8, dtype=torch.uint8, device=masked.device)
            forbidden = (bits[:, :, None] & places).flatten(1) == 0
            known.masked_fill_(forbidden[:, : automaton.vocab_size], -math.inf)
        if masked.shape != known.shape:
            masked[:, automaton.vocab_size :] = -math.inf
        return masked
