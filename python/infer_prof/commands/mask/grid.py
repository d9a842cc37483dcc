"""The mask alone, over vocabularies, automata and batch sizes."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from infer_prof import host, options
from infer_prof.commands.mask import Mask, automata, cell
from infer_prof.commands.mask.section import Data, MaskGrid
from infer_prof.engine.masking import Automaton
from infer_prof.errors import InferProfError
from infer_prof.measure import recording, warnings
from infer_prof.measure.flags import Progress
from infer_prof.runtimes.torch.runtime import installed_versions

_STEPS = 1000
_TARGET_S = 1e-4
_FLOOR_FACTOR = 1.5
_SCALING_STATES = (10, 100, 1000, 10_000)
_SCALING_VOCAB_SIZE = 151_643
_SCALING_REPEAT = 5
_QUIET_CPU_SHARE = 0.9
# The logits, their fresh copy, the bandwidth probe and the processor's result.
_COPIES = 4


def measure(asked: Mask, progress: Progress) -> Data:
    clock = cell.Clock(asked.repeat or _STEPS, asked.warmup, asked.cell_seconds)
    sizes = {"vocab_size": sorted(options.listed(asked.vocab_size)), "batch": sorted(options.listed(asked.batch))}
    data: Data = recording.begin("mask", {**sizes, **vars(clock), "seed": asked.seed}, 1)
    grid = MaskGrid(
        target_s=_TARGET_S,
        floor_factor=_FLOOR_FACTOR,
        cells=[],
        automata=[],
        scaling=[],
        unsatisfiable=None,
        missing={},
    )
    data["mask"] = {"budget": asked.budget, "grid": grid, "generation": None}
    with recording.keeping_finished(data, lambda: grid["cells"]):
        _fill(data, grid, clock, progress)
    return data


def _fill(data: Data, grid: MaskGrid, clock: cell.Clock, progress: Progress) -> None:
    vocab_sizes, batches, seed = (data["settings"][key] for key in ("vocab_size", "batch", "seed"))
    budget = data["mask"]["budget"]
    largest = f"A batch of {max(batches)} at {max(vocab_sizes):,} tokens"
    host.require_memory(_COPIES * 4 * max(vocab_sizes) * max(batches), largest, "Use a smaller batch (-b).")
    devices = _torch_devices(data, grid, progress)
    wall_s, cpu_s = time.perf_counter(), time.process_time()

    progress("Building sparse automata")
    for states in _SCALING_STATES:
        make = automata.sparse(_SCALING_VOCAB_SIZE, states, seed)
        automaton, build = automata.built("sparse", make, _SCALING_REPEAT)
        automata.survey(automaton, build)
        grid["scaling"].append(build)
    try:
        automata.chain(vocab_sizes[0], automata.STATES - 1, seed)()._core.check_budget(budget)
    except InferProfError as error:
        grid["unsatisfiable"] = str(error)

    for vocab_size in vocab_sizes:
        logits = np.random.default_rng(seed).random((max(batches), vocab_size), np.float32)
        for name, make in _makers(vocab_size, budget, seed).items():
            progress(f"Timing the {name} automaton at {vocab_size:,} tokens")
            automaton, build = automata.built(name, make)
            automata.survey(automaton, build)
            grid["automata"].append(build)
            walk = cell.Walk.through(automaton, budget, seed)
            for batch in batches:
                result = cell.measure(build, automaton, walk, logits[:batch], clock)
                for device in devices:
                    timing = cell.measure_processor(automaton, walk, logits[:batch], clock, device)
                    result["timings"][f"processor_{device}"] = timing
                grid["cells"].append(result)

    if (share := (time.process_time() - cpu_s) / (time.perf_counter() - wall_s)) < _QUIET_CPU_SHARE:
        message = f"The grid had only {share:.0%} of a CPU's time. Close other programs and run again."
        warnings.add(data, "busy_machine", message)


def _makers(vocab_size: int, budget: int, seed: int) -> dict[str, Callable[[], Automaton]]:
    vocabulary = automata.vocabulary(vocab_size, seed)
    return {
        "chain": automata.chain(vocab_size, budget, seed),
        "sparse": automata.sparse(vocab_size, automata.STATES, seed),
        "dense": partial(Automaton._of_regex, automata.DENSE_REGEX, vocabulary),
        "schema": partial(Automaton._of_schema, automata.SCHEMA, vocabulary),
    }


def _torch_devices(data: Data, grid: MaskGrid, progress: Progress) -> list[str]:
    if len(versions := installed_versions()) < 2:
        reason = "it needs torch and transformers: pip install 'infer-prof[torch]'."
        grid["missing"] = dict.fromkeys(("processor_cpu", "processor_cuda"), reason)
        return []
    progress("Importing torch")
    import torch

    data["software"]["libraries"] |= versions
    if torch.cuda.is_available():
        return ["cpu", "cuda"]
    grid["missing"] = {"processor_cuda": "torch finds no CUDA device."}
    return ["cpu"]
