"""Our own engine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Literal, NamedTuple

from infer_prof import _core, defaults
from infer_prof.engine import likelihood
from infer_prof.engine.generation import Generation
from infer_prof.engine.kv_policy import Policy
from infer_prof.engine.model import Model, load
from infer_prof.errors import InferProfError
from infer_prof.options import NOT_TEXT
from infer_prof.record.schema import Converted
from infer_prof.runtimes import prompts
from infer_prof.runtimes.protocol import Answer, Facts, Lap, Request, Runtime, Sample, Setup, Workload
from infer_prof.runtimes.refusals import require_room

_lap_fields = itemgetter(*Lap._fields)


class LoadedModel(NamedTuple):
    model: Model
    is_cold: bool
    """Whether it is known not to have run yet."""


@dataclass(frozen=True)
class NativeOptions:
    model: str | None = None
    weights: Literal[defaults.WEIGHT_TYPES] | None = None  # type: ignore[valid-type]
    kv: Policy | None = field(default=None, metadata=NOT_TEXT)
    loaded: LoadedModel | None = field(default=None, metadata=NOT_TEXT)
    """A model of the caller's, to use in place of loading one."""


class NativeRuntime(Runtime[NativeOptions]):
    name = "native"
    options_type = NativeOptions
    has_laps = True

    def __init__(self, options: NativeOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._weights = options.weights or setup.weights
        self._converted: dict[str, list[Converted]] = {}
        self._batch, self._is_profiled = 1, False
        if options.loaded:
            self.model, self.is_cold = options.loaded
            self.source, self._callers_threads = self.model._source, self.model.threads
            self.held_bytes = self.model._engine.weight_bytes
        elif source := self._source_of(options.model):
            self.source = source
        else:
            raise InferProfError("native needs a model. Give MODEL, or write native:model=MODEL.")

    def memory_bytes(self) -> int:
        if self.options.loaded:
            return 0
        source = self.source
        is_random = self.setup.random_weights
        opened = source.open() if source.weights_cached() and not is_random else source.preview()
        return source.planned_bytes(*opened, self._weights, is_random)

    def load(self) -> None:
        if not self.options.loaded:
            setup = self.setup
            self.model = load(
                self.source,
                threads=setup.threads,
                weights=self._weights,
                random_weights=setup.random_weights,
                seed=setup.seed,
            )
        self.load_s = self.model._load_s  # Without a download.

    def prepare(self, workload: Workload) -> None:
        self.model.threads, self._batch = workload.threads, workload.batch
        self._converted = {}

    def run(self, request: Request) -> Sample:
        model, workload = self.model, request.workload
        context, timed = prompts.token_ids(request, model.vocab_size, self.source.bos_id, model.encode)
        require_room(model._spec.context_length, workload, len(timed[0]))
        decoder = self._decoder(workload.batch)
        if workload.depth:
            decoder.extend(context)
        decoder.record = request.instrumented

        arrivals_s = Generation(decoder, timed, workload.new_tokens).run().arrivals_s
        sample = Sample(arrivals_s, len(timed[0]), workload.new_tokens, figures={"kv_bytes": decoder.kv_bytes})
        if request.instrumented:
            self._is_profiled = True
            sample.laps = [[Lap(*_lap_fields(lap)) for lap in laps] for laps in decoder.take_laps()]
        return sample

    def _decoder(self, batch: int, stop_ids: Iterable[int] = ()) -> _core.Decoder:
        kv = self.options.kv.to_json() if self.options.kv else None
        return self.model._engine.decoder(batch, kv=kv, stop_ids=list(stop_ids))

    def answer(self, text: str, new_tokens: int) -> Answer:
        ids = self.model.encode(text)
        made = Generation(self._decoder(1, self.source.stop_ids), [ids], new_tokens).run()
        return Answer(self.model.decode(made.ids, skip_special=True), Sample(made.arrivals_s, len(ids), len(made.ids)))

    def perplexity(self, text: str, most_tokens: int) -> float:
        ids = self.model.encode(text)[: min(most_tokens, self.model._spec.context_length)]
        return likelihood.perplexity(self.model._engine.session().feed_all(ids), ids)

    def _planned(self, file_type: str) -> list[Converted]:
        _, plan = self.source.plan(file_type)
        found: dict[tuple[int | None, str], Converted] = {}
        for lap in (lap for lap in plan.step(0, self._batch) if lap["dtype"] and lap["component"] != "moe_router"):
            layer, component = key = lap["layer"], lap["component"]
            own = found.setdefault(key, Converted(layer=layer, component=component, bytes=0, kind=lap["kind"]))
            own["bytes"] += lap["bytes"] - lap["activation_bytes"]
        return list(found.values())

    def facts(self) -> Facts:
        model, engine = self.model, self.model._engine
        if self._is_profiled and not self._converted:
            self._converted = {file_type: self._planned(file_type) for file_type in defaults.SMALLER_WEIGHT_TYPES}
        return Facts(
            version=_core.VERSION,
            device="cpu",
            weights=self._weights or self.source.stored_type(engine.weight_types),
            threads=engine.threads,
            kv_type="f16",
            skips_shared_layers=any(layer.kv_source is not None for layer in model._spec.attentions) or None,
            fused=engine.fused,
            settings={
                "isa": engine.isa,
                "weight_bytes": engine.weight_bytes,
                "weight_types": engine.weight_types,
                "kernels": {
                    name: {phase: kernel for phase, (kernel, _) in phases.items()}
                    for name, phases in engine.kernels.items()
                },
            },
            model=dict(model._facts()),
            converted=self._converted,
        )

    def close(self) -> None:
        if self.options.loaded:
            self.model.threads = self._callers_threads


RUNTIME = NativeRuntime
