"""One server under test: sets it up, loads it, and turns what was recorded into a report's records."""

import math
import secrets
import statistics
from dataclasses import replace
from typing import Any

from infer_prof.commands.capacity import figures, traffic
from infer_prof.commands.capacity.load import Load
from infer_prof.commands.capacity.schema import Level, LoadedServer, LoadRequest, Outcome
from infer_prof.commands.capacity.traffic import Question, Traffic
from infer_prof.record.schema import Repeat
from infer_prof.runtimes.protocol import RunFailed, Workload
from infer_prof.runtimes.servers.endpoint import CutShort, Refused
from infer_prof.runtimes.servers.recorder import Exchange, Unsent
from infer_prof.runtimes.servers.server import ServerRuntime

_ALONE = 3
_BURST_PROMPT_TOKENS, _BURST_S, _BURST_TOKENS = 8, 0.5, (16, 128)
_OUTCOMES: dict[type, Outcome] = {Refused: "refused", CutShort: "cut", Unsent: "unsent"}
_QUOTED_CHARACTERS = 16


class Subject:
    def __init__(self, runtime: ServerRuntime[Any], asked: Traffic, record: LoadedServer) -> None:
        self.runtime, self.record, self._traffic = runtime, record, asked

    def start(self, shared_prefix: int) -> None:
        runtime, record, asked = self.runtime, self.record, self._traffic
        runtime.load()
        # Few texts have a token for every two bytes, and the runtime adds room of its own.
        longest = max((len(text.encode(errors="replace")) // 2 for text in asked.texts), default=asked.prompt_tokens[1])
        runtime.prepare(Workload(shared_prefix + longest, asked.new_tokens[1], 0, 1, runtime.setup.threads))
        if shared_prefix:
            runtime.allow_cache()
            prefix = runtime.words(secrets.randbits(64), shared_prefix + round(runtime.added_tokens))
            self._traffic = replace(asked, prefix=prefix)
        self.settle()
        facts, questions = runtime.facts(), self._traffic.questions(runtime)
        record["model"], record["version"] = facts.model["name"], facts.version
        record["settings"] = facts.settings | {"device": facts.device}
        for _ in range(_ALONE):
            record["alone"] += self._records(Load(runtime, questions).by_schedule([0.0]))
            if record["alone"][-1]["outcome"] == "unfinished":
                break

    def settle(self) -> None:
        """It waits behind whatever the last level left in the server's queue, and fills the cache with the prefix."""
        self.runtime.settle()
        if self._traffic.prefix:
            self.runtime.complete(self._traffic.prefix, 1)

    def level(self, users: int | None, rate: float | None, seconds: float, most_reads: int) -> Level:
        ramp_s = 0.0 if users == 1 else figures.usual(self.record["alone"], "latency")
        load = Load(self.runtime, self._traffic.questions(self.runtime), ramp_s, seconds, most_reads)
        if rate:
            count = round(rate * seconds)
            load.window_s = count / rate
            load.by_schedule(traffic.arrivals(count, ramp_s, load.window_s, self._traffic.seed))
        else:
            load.by_users(users or 1)
        return {
            "runtime": self.record["runtime"],
            "users": users,
            "rate": rate,
            "window_s": load.window_s,
            "records": self._records(load),
            "timer_lags_s": [round(lag_s, 6) for lag_s in load.lags_s],
            "client_cpu": load.cpu_share,
        }

    def count_slots(self, count: int, most_count: int) -> None:
        """Under load, requests also wait for each other's prefill. These have next to none.

        The burst grows until one of it has to wait, but never past the load that was asked for.
        """
        step_s, (least, most) = figures.usual(self.record["alone"], "tpot"), _BURST_TOKENS
        tokens = self.record["burst_tokens"] = round(statistics.median([least, _BURST_S / (step_s or 1), most]))
        length = _BURST_PROMPT_TOKENS + math.ceil(self.runtime.added_tokens)
        questions = Traffic([length] * 2, [tokens] * 2).questions(self.runtime)
        while True:
            burst = self.record["burst"] = self._records(Load(self.runtime, questions).by_schedule([0.0] * count))
            if count >= most_count or figures.most_decoding(burst) < count:
                return
            count = min(2 * count + 1, most_count)

    def _records(self, load: Load) -> list[LoadRequest]:
        start_s = load.began_s + load.ramp_s
        due = ((question, each) for question, each in load.sent if each.due_s - start_s < load.window_s)
        return [self._record(question, exchange, start_s) for question, exchange in due]

    def _record(self, question: Question, exchange: Exchange, start_s: float) -> LoadRequest:
        due_s, sent_s, end_s = (at_s - start_s for at_s in (exchange.due_s, exchange.sent_s, exchange.end_s))
        record = LoadRequest(
            due_s=due_s, sent_s=sent_s, end_s=end_s, outcome="ok", error=None, answer=None, cached_tokens=0
        )
        try:
            completion = self.runtime.whole(question.prompt, self.runtime.read(*question, exchange.replay()))
            sample = completion.sample()
        except RunFailed as error:
            record["outcome"], record["error"] = _OUTCOMES.get(type(error), "failed"), str(error)
            if not exchange.is_over:
                record["outcome"] = "unfinished"
                record["error"] = "It had not ended when the level did. If the server is only slow, raise its timeout."
            elif self._traffic.texts:
                record["error"] = _without_quote(str(error), question.prompt)
            return record
        # `bench` leaves out the time that Ollama takes to find or load the model, but a user waits for it.
        load_s = sample.figures.get("server_load_s", 0.0)
        record["cached_tokens"] = completion.cached_tokens
        record["answer"] = Repeat(
            arrivals_s=[round(at_s + load_s, 7) for at_s in sample.arrivals_s],
            prompt_tokens=sample.prompt_tokens,
            new_tokens=sample.new_tokens,
            figures={},
            decoded_tokens=completion.arrivals.decoded_tokens,
            missing={name: why for name, why in sample.missing.items() if name in figures.METRICS},
        )
        return record


def _without_quote(message: str, prompt: str) -> str:
    """A server's error may repeat the prompt, which must stay out of the report."""
    prompt = " ".join(prompt.split())
    for start in range(len(message) - _QUOTED_CHARACTERS + 1):
        if message[start : start + _QUOTED_CHARACTERS] in prompt:
            return f"{message[:start]} [the prompt]"
    return message
