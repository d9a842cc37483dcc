#!/usr/bin/env python3
"""The mask beside llguidance and xgrammar, on the schemas of JSONSchemaBench (guidance-ai/jsonschemabench).

It needs `pip install xgrammar llguidance`. The libraries take turns on each schema, on one thread, with their
tokenizers already read. The time to the first mask runs from the schema's text to a bitmask. The jsonschema library
judges our random walks under a tight and two loose budgets.
"""

import argparse
import collections
import multiprocessing
import random
import re
import statistics
import time
import warnings
from pathlib import Path

import infer_prof
import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
import transformers
from infer_prof.commands.mask.generation import is_valid
from infer_prof.engine.masking.schema import document_of

SLACKS = (0, 12, 150)
PEER_SECONDS = 5


class Ours:
    name = "infer-prof"

    def __init__(self, tokenizer, budget):
        self.tokenizer, self.budget = tokenizer, budget

    def first_mask(self, text):
        self.fsm = None
        self.fsm = infer_prof.Automaton.from_schema(text, self.tokenizer)
        # As a caller must, where the budget is too small.
        budget = self.budget if self.fsm.reaches([0], [self.budget])[0] else self.fsm.min_budget
        self.fsm._core.allowed(np.zeros(1, np.int64), np.array([budget]), self.fsm.stop_ids)


class Llguidance:
    name = "llguidance"

    def __init__(self, tokenizer, _):
        self.tokenizer = llguidance.hf.from_tokenizer(tokenizer)
        self.bits = llguidance.numpy.allocate_token_bitmask(1, len(tokenizer))

    def first_mask(self, text):
        matcher = llguidance.LLMatcher(self.tokenizer, llguidance.LLMatcher.grammar_from_json_schema(text), log_level=0)
        llguidance.numpy.fill_next_token_bitmask(matcher, self.bits)
        if matcher.is_error():
            raise ValueError(matcher.get_error())


class Xgrammar:
    name = "xgrammar"

    def __init__(self, tokenizer, _):
        import xgrammar

        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        self.compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self.matcher, self.bits = xgrammar.GrammarMatcher, xgrammar.allocate_token_bitmask(1, len(tokenizer))

    def first_mask(self, text):
        self.matcher(self.compiler.compile_json_schema(text)).fill_next_token_bitmask(self.bits)


def attempt(library, text):
    """The seconds, and the reason if it is refused."""
    start_s = time.perf_counter()
    try:
        library.first_mask(text)
    except (infer_prof.InferProfError, ValueError, RuntimeError) as error:
        return time.perf_counter() - start_s, str(error)
    return time.perf_counter() - start_s, None


def attempt_apart(library, text):
    """In a process of its own, since it may crash or take minutes."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(attempt(library, text)))
    child.start()
    result = ours.recv() if ours.poll(PEER_SECONDS) else (PEER_SECONDS, "no answer in time")
    child.kill()
    child.join()
    return result


def walk(fsm, budget, noise, rng):
    """The ids, or None if no stop id came in time. With the seconds of each step."""
    ids, state, steps_s = [], [0], []
    while True:
        start, left, start_s = rng.randrange(fsm.vocab_size), [budget - len(ids)], time.perf_counter()
        token = int(fsm.argmax(noise[None, start : start + fsm.vocab_size], state, left)[0])
        steps_s.append(time.perf_counter() - start_s)
        if token < 0 or token in fsm.stop_ids:
            return None if token < 0 else ids, steps_s
        state = fsm.advance(state, [token], left)
        ids.append(token)


def judged(fsm, path, tokenizer, counts, noise, rng):
    schema = document_of(path)
    for slack in SLACKS:
        ids, steps_s = walk(fsm, fsm.min_budget + slack, noise, rng)
        yield from steps_s
        try:
            text = ids and tokenizer.backend_tokenizer.decode(ids)
            verdict = "unfinished" if ids is None else "valid" if is_valid(schema, text) else "invalid"
        except infer_prof.InferProfError:
            verdict = "not judged, as jsonschema can't use the schema"
        counts[verdict] += 1
        if verdict in ("unfinished", "invalid"):
            print(f"{verdict}: {path} {text!r:.300}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="JSONSchemaBench's folder `data`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemas", type=int, default=200, help="drawn at random; 0 for all")
    parser.add_argument("--peers", nargs="*", default=["llguidance", "xgrammar"])
    parser.add_argument("--budget", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-walks", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    rng, paths = random.Random(args.seed), sorted(args.data.glob("*/*.json"))
    paths = rng.sample(paths, args.schemas or len(paths))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    kinds = [Ours, *(kind for kind in (Llguidance, Xgrammar) if kind.name in args.peers)]
    results = {kind(tokenizer, args.budget): [] for kind in kinds}
    ours, counts, steps_s = next(iter(results)), collections.Counter(), []
    noise = np.random.default_rng(args.seed).random(2 * len(tokenizer), np.float32)
    for library in results:
        library.first_mask('{"type": "string"}')
    for path in paths:
        text = path.read_text(encoding="utf-8")
        for library, own in results.items():
            own.append((*(attempt_apart if isinstance(library, Xgrammar) else attempt)(library, text), path))
        if ours.fsm and not args.no_walks:
            steps_s += judged(ours.fsm, path, tokenizer, counts, noise, rng)

    print(f"{len(paths):,} schemas, {len(tokenizer):,} tokens\n")
    print("| | taken | first mask, ms: median | 90% | 99% | slowest | slowest refusal |\n" + "|---" * 7 + "|")
    for library, own in results.items():
        taken = [seconds for seconds, refusal, _ in own if not refusal]
        times_s = *np.percentile(taken, [50, 90, 99, 100]), max((each[0] for each in own if each[1]), default=0)
        cells = " | ".join(f"{seconds * 1e3:,.2f}" for seconds in times_s)
        print(f"| {library.name} | {len(taken):,} ({len(taken) / len(own):.1%}) | {cells} |")
    print(
        "\nOur slowest:",
        *(f"{each[2]} {each[0]:.2f} s" for each in sorted(results[ours], key=lambda each: each[0])[-5:]),
        sep="\n  ",
    )
    causes = collections.defaultdict(list)
    for _, refusal, path in filter(lambda each: each[1], results[ours]):
        causes[re.sub(r"\$[.\[]\S*|\"[^\"]*\"|'[^' ]*' ", "… ", refusal)[:130]].append(path)
    print("Our refusals:")
    for cause, own in sorted(causes.items(), key=lambda each: -len(each[1])):
        print(f"  {len(own)}: {cause} ({own[0]})")
    if steps_s:
        times_s = statistics.median(steps_s), statistics.fmean(steps_s), np.percentile(steps_s, 99), max(steps_s)
        print("Our walks:", dict(counts))
        print(
            "Their steps, most in new states, ms: median {:.3f}, mean {:.3f}, 99% {:.2f}, slowest {:.0f}".format(
                *np.multiply(times_s, 1e3)
            )
        )


if __name__ == "__main__":
    main()
