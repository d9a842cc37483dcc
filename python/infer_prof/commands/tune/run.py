"""Searches the settings within the time, and confirms the best against the start."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import optuna

from infer_prof import defaults, host
from infer_prof.commands.tune import Tune, paste, section
from infer_prof.commands.tune.section import Confirmation, Data, Trial, Tuning
from infer_prof.commands.tune.space import KEPT, LOSSY, Choice, Space
from infer_prof.commands.tune.subject import Pool, Subject
from infer_prof.errors import InferProfError
from infer_prof.measure import plan, recording, texts, warnings
from infer_prof.measure.flags import Progress
from infer_prof.measure.settings import Settings
from infer_prof.models import Source, resolve
from infer_prof.record import privacy
from infer_prof.runtimes.protocol import Facts, RuntimeSpec
from infer_prof.runtimes.worker import Failure

_LEAST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 2, 3, 10
# A trial gets a second request unless it is this far behind the best, and a third if it is this close.
_HOPELESS, _CLOSE = 1.5, 1.1
# A second request costs nothing to speak of if it takes less than this of all the time.
_QUICK_SHARE = 0.02
# A gain this large that is not yet sure gets more rounds, even when the time is out.
_LARGE_GAIN = 1.5
# The search ends after so many fresh trials without this gain, or when it keeps proposing known ones.
_PATIENCE, _LEAST_GAIN, _MOST_REPEATS = 3, 1.02, 30
_LOSS_TOKENS, _LOSS_CHARACTERS = 256, 4096


def run(asked: Tune, progress: Progress) -> Data:
    specs = plan.specs_of(asked.runtime)
    if len(specs) != 1 or specs[0].written is None or specs[0].name == "openai":
        raise InferProfError("tune takes one of native, llama.cpp, ollama and torch. For llama-server, use llama.cpp.")
    if asked.max_loss is not None and asked.random_weights:
        raise InferProfError("Random weights have no quality to lose. Leave out --random-weights or --max-loss.")
    if asked.max_loss is not None and specs[0].is_server:
        raise InferProfError("Ollama shows no logits to measure a loss by. Tune its file with -r llama.cpp.")
    own = ("prompt_tokens", "new_tokens", "depth", "threads", "prompt", "random_weights")
    planned = plan.make(Settings(asked.model, **{key: getattr(asked, key) for key in own}), specs)
    settings = {
        "model": planned.setup.model,
        **asdict(planned.workloads[0]),
        **privacy.prompt_settings(asked.prompt, False),
    }
    settings |= {"seconds": asked.seconds, "max_loss": asked.max_loss, "load_noise": defaults.LOAD_NOISE}
    data: Data = recording.begin("tune", settings, planned.setup.threads) | {"model": planned.model}
    with closing(Pool()) as pool:
        search = _Search(asked, planned, data, progress, pool)
        with recording.keeping_finished(data, lambda: True):
            search.explore()
            search.confirm()
    data["tune"] = search.result()
    return data


class _Search:
    def __init__(self, asked: Tune, planned: plan.Plan, data: Data, progress: Progress, pool: Pool) -> None:
        self._subject, start = partial(Subject, text=asked.prompt, pool=pool), planned.specs[0]
        self._asked, self._data, self._progress, self._begun_s = asked, data, progress, time.monotonic()
        self._trials: list[Trial] = []
        self._choices: list[Choice] = []
        self._facts: dict[int, Facts] = {}
        self._confirmation: Confirmation | None = None
        self._perplexity, self._peak_bytes, self._loading_s, workload = math.nan, 0, math.inf, planned.workloads[0]
        try:
            self._time({}, subject := self._subject(start, planned.setup, workload))
        except Failure as failure:
            raise failure.bad_input or InferProfError(f"{start.label} can't run as given. {failure.reason}") from None
        if asked.prompt is not None:
            data["settings"]["prompt_tokens"] = subject.prompt_tokens
        known = self._facts[0], data["machine"], asked.max_loss is not None, asked.prompt is not None, progress
        self._space = Space(start, planned.setup, workload, _source(start, planned, self._facts[0]), *known)

    def _left_s(self) -> float:
        return self._asked.seconds - (time.monotonic() - self._begun_s)

    def _seconds(self, index: int) -> float:
        trial = self._trials[index]
        return statistics.median_low(trial["latency_s"]) if trial["status"] == "ok" else math.inf

    @property
    def _best(self) -> int:
        return min(range(len(self._trials)), key=self._seconds)

    def _note(self, choice: Choice, trial: Trial) -> None:
        self._choices.append(choice)
        self._trials.append(trial)

    def _time(self, choice: Choice, subject: Subject) -> None:
        self._progress(f"Trial {len(self._trials) + 1}: {section.title(subject.spec.label, subject.threads)}")
        with subject:
            begun_s, times_s = time.monotonic(), [subject.request()]
            self._loading_s = min(self._loading_s, max(time.monotonic() - begun_s - times_s[0], 0))
            best_s = self._seconds(self._best) if self._trials else 0
            if times_s[0] < _HOPELESS * best_s or times_s[0] < _QUICK_SHARE * self._asked.seconds:
                times_s.append(subject.request())
            if best_s / _CLOSE < statistics.median_low(times_s) < best_s * _CLOSE:
                times_s.append(subject.request())
            facts, peak_bytes = subject.facts()
            threads = facts.threads or subject.threads
            trial = Trial(
                runtime=subject.spec.label, threads=threads, status="ok", reason=None, latency_s=times_s, loss=None
            )
            if (most := self._asked.max_loss) is not None and (not choice or choice.keys() & LOSSY):
                text = texts.language_reference("Leave out --max-loss.")[:_LOSS_CHARACTERS]
                perplexity = subject.call("perplexity", text, _LOSS_TOKENS)
                self._perplexity = self._perplexity if choice else perplexity
                loss = 100 * (perplexity / self._perplexity - 1)
                trial["loss"] = loss if math.isfinite(loss) else None
                if choice and not loss <= most:
                    trial["status"], trial["reason"] = "dropped", f"Its perplexity is {loss:.3g}% higher."
        if trial["status"] == "ok":
            self._peak_bytes = max(self._peak_bytes, peak_bytes or 0)
        self._facts[len(self._trials)] = facts
        self._note(choice, trial)

    def _try(self, choice: Choice) -> None:
        subject = None
        try:
            subject = self._subject(*self._space.settings(choice))
            if (reason := self._space.objection(choice, self._seconds(self._best))) is None:
                return self._time(choice, subject)
            status: Any = "dropped"
        except InferProfError:  # The runtime takes no such mix.
            return None
        except Failure as failure:
            status, reason = "failed", failure.reason
        assert subject
        label, threads = subject.spec.label, subject.threads or self._facts[0].threads
        return self._note(
            choice, Trial(runtime=label, threads=threads, status=status, reason=reason, latency_s=[], loss=None)
        )

    def _moves(self) -> Iterator[Choice]:
        """The likeliest mix, and then each setting in turn from the best so far, since most gain on their own."""
        yield self._space.likeliest()
        for key, others in self._space.values.items():
            for value in others:
                yield self._choices[self._best] | {key: value}
        for key in self._space.likeliest():
            yield self._choices[self._best] | {key: KEPT}

    def explore(self) -> None:
        """After those moves, Optuna looks for settings that only win together."""
        choices = {
            key: optuna.distributions.CategoricalDistribution([KEPT, *others])
            for key, others in self._space.values.items()
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=0))
        moves, fruitless, repeats = itertools.chain([{}], self._moves()), 0, 0
        while choices and fruitless < _PATIENCE and repeats < _MOST_REPEATS:
            if (move := next(moves, None)) is not None:
                study.enqueue_trial(dict.fromkeys(choices, KEPT) | move)
            proposed = study.ask(dict(choices))
            choice = {key: value for key, value in proposed.params.items() if value != KEPT}
            if choice in self._choices:
                repeats += 1
            elif self._left_s() < self._needed_s() and len(self._trials) > 1:
                message = "The time ran out before the search had settled. Raise --seconds, or lower -p or -n."
                return warnings.add(self._data, "out_of_time", message)
            else:
                before_s, count = self._seconds(self._best), len(self._trials)
                self._try(choice)
                repeats += len(self._trials) == count
                has_gained = before_s > _LEAST_GAIN * self._seconds(self._best)
                fruitless = 0 if has_gained else fruitless + (move is None and len(self._trials) > count)
            study.tell(proposed, self._seconds(self._choices.index(choice)) if choice in self._choices else math.inf)
        return None

    def _needed_s(self) -> float:
        """For one more trial, and the shortest confirmation."""
        best_s = self._seconds(self._best)
        return 3 * self._loading_s + 2 * best_s + _LEAST_ROUNDS * (self._seconds(0) + best_s)

    def confirm(self) -> None:
        """The best of many noisy trials flatters itself, so none of their times count here."""
        if not (best := self._best):
            return
        pair = [self._subject(*self._space.settings(self._choices[index])) for index in (0, best)]
        found = self._confirmation = Confirmation(trial=best, start_s=[], best_s=[])
        has_room = 2 * self._peak_bytes < 0.8 * host.available_memory_bytes()
        with pair[0], pair[1]:
            try:
                for number in range(_MOST_ROUNDS):
                    if number >= _LEAST_ROUNDS and self._is_settled(found):
                        return
                    self._progress(f"Confirming the best against the start, round {number + 1}")
                    for side in (0, 1)[:: -1 if number % 2 else 1]:
                        if not has_room:
                            pair[1 - side].stop()
                        found["best_s" if side else "start_s"].append(pair[side].request())
            except Failure as failure:
                self._confirmation = None
                warnings.add(self._data, "unconfirmed", f"The best trial could not be run again. {failure.reason}")

    def _is_settled(self, found: Confirmation) -> bool:
        """Stopping at the first significant round would raise false claims, so only a gain far beyond doubt does."""
        speedup = section.tried_speedup(found, defaults.LOAD_NOISE)
        assert speedup and speedup["low"]
        if speedup["low"] ** 2 > speedup["value"] > 1:
            return True
        is_out_of_time = self._left_s() < found["start_s"][-1] + found["best_s"][-1]
        is_worth_more = speedup["value"] > _LARGE_GAIN and not section.is_gain(speedup)
        return len(found["best_s"]) >= _USUAL_ROUNDS and is_out_of_time and not is_worth_more

    def result(self) -> Tuning:
        found = self._confirmation
        index = found["trial"] if found and section.is_gain(section.tried_speedup(found, defaults.LOAD_NOISE)) else 0
        lines = paste.lines(*self._space.settings(self._choices[index]), self._facts[index], self._space.source)
        runtime, threads = self._trials[index]["runtime"], self._trials[index]["threads"]
        return Tuning(runtime=runtime, threads=threads, lines=lines, trials=self._trials, confirmation=found)


def _source(start: RuntimeSpec, planned: plan.Plan, facts: Facts) -> Source | None:
    name = facts.model["name"] if start.is_server else start.options.model or planned.setup.model
    with suppress(InferProfError):  # Another machine's Ollama has a store of its own.
        return resolve(str(name))
    return None
