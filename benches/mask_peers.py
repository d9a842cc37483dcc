#!/usr/bin/env python3
"""The mask beside xgrammar and llguidance, on one schema, one tokenizer and one thread.

It needs `pip install xgrammar llguidance`. Each library constrains the same model, with the same noise for sampling, to
count the outputs that are complete within the budget. For the times, all three then replay the same outputs in turns,
so that they mask the same steps. A step is all that a library needs for one token: finding the mask, writing it into
the logits, and advancing.
"""

import argparse
import importlib.metadata
import json
import statistics
import time
from functools import cache, partial
from pathlib import Path

import infer_prof
import llguidance
import llguidance.hf
import llguidance.numpy
import llguidance.torch
import numpy as np
import torch
import transformers
import xgrammar
from infer_prof.commands.mask.automata import SCHEMA
from infer_prof.commands.mask.generation import Constraint
from infer_prof.engine.masking import tokens
from infer_prof.engine.masking.schema import document_of

TEMPERATURE = 0.8
COMPILES = 3
REPLAYS = 5


class Ours:
    name = "infer-prof"

    def __init__(self, tokenizer, vocab_size, stop):
        self.vocabulary = tokens.read(tokens.origin_of(tokenizer), vocab_size, (stop,))

    def compile(self, schema):
        self.fsm = infer_prof.Automaton._of_schema(document_of(schema), self.vocabulary)

    def start(self, budget):
        self.state, self.remaining = np.zeros(1, np.int64), np.array([budget])

    def find(self):
        self.fsm._core.allowed(self.state, self.remaining, self.fsm.stop_ids)

    def mask(self, logits, _):
        self.fsm.apply(logits, self.state, self.remaining)

    def advance(self, token):
        self.state = self.fsm.advance(self.state, [token], self.remaining)
        self.remaining[0] -= 1


@cache
def fastest_writer(vocab_size):
    """The peers share a layout of bits, so both get the fastest of their ways to write it into logits."""
    writers = {
        "xgrammar's CPU kernel": xgrammar.apply_token_bitmask_inplace,
        "xgrammar's torch.compile": partial(xgrammar.apply_token_bitmask_inplace, backend="torch_compile"),
        "llguidance's torch.compile": llguidance.torch.apply_token_bitmask_inplace,
        "llguidance's numpy": lambda logits, bits: llguidance.numpy.apply_token_bitmask_inplace(
            logits.numpy(), bits.numpy()
        ),
    }
    logits, bits = torch.zeros(1, vocab_size), xgrammar.allocate_token_bitmask(1, vocab_size)
    # A step allows next to nothing or next to everything.
    masks = (torch.zeros_like(bits), torch.full_like(bits, -1))

    def seconds(name):
        return sum(min(timed(partial(writers[name], logits, each))[1] for _ in range(50)) for each in masks)

    best = min(writers, key=seconds)
    print(f"The peers write logits with {best}.")
    return writers[best]


class Xgrammar:
    name = "xgrammar"

    def __init__(self, tokenizer, vocab_size, stop):
        self.info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size, stop_token_ids=[stop])
        self.bits, self.write = xgrammar.allocate_token_bitmask(1, vocab_size), fastest_writer(vocab_size)

    def compile(self, schema):
        compiler = xgrammar.GrammarCompiler(self.info, max_threads=1, cache_enabled=False)
        self.matcher = xgrammar.GrammarMatcher(compiler.compile_json_schema(json.dumps(schema), max_whitespace_cnt=1))

    def start(self, _):
        self.matcher.reset()

    def find(self):
        return self.matcher.fill_next_token_bitmask(self.bits)

    def mask(self, _, tensor):
        if self.find():
            self.write(tensor, self.bits)

    def advance(self, token):
        if not self.matcher.accept_token(token):
            raise ValueError(f"xgrammar rejects token {token}")


class Llguidance:
    name = "llguidance"

    def __init__(self, tokenizer, vocab_size, stop):
        self.tokenizer = llguidance.hf.from_tokenizer(tokenizer, n_vocab=vocab_size, eos_token=stop)
        self.bits = llguidance.numpy.allocate_token_bitmask(1, vocab_size)
        self.bits_tensor, self.write = torch.from_numpy(self.bits), fastest_writer(vocab_size)

    def compile(self, schema):
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": " ?"})
        self.matcher = llguidance.LLMatcher(self.tokenizer, grammar)

    def start(self, _):
        self.matcher.reset()

    def find(self):
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.bits)

    def mask(self, _, tensor):
        self.find()
        self.write(tensor, self.bits_tensor)

    def advance(self, token):
        if not self.matcher.consume_token(token):
            raise ValueError(f"llguidance rejects token {token}: {self.matcher.get_error()}")


def timed(call):
    start_ns = time.perf_counter_ns()
    result = call()
    return result, (time.perf_counter_ns() - start_ns) / 1e9


def generate(library, model, prompt, budget, stop, seed):
    rng, session, ids = np.random.default_rng(seed), model.session(), []
    library.start(budget)
    while len(ids) < budget:
        logits = session.feed(ids[-1:] or prompt)[None]
        library.mask(logits, torch.from_numpy(logits))
        if (token := int(np.argmax(logits[0] / TEMPERATURE + rng.gumbel(size=model.vocab_size)))) == stop:
            break
        library.advance(token)
        ids.append(token)
    return ids


def replay(library, ids, budget, fresh):
    """Seconds for each step."""
    logits = fresh.copy()
    tensor = torch.from_numpy(logits)

    def step(token):
        library.mask(logits, tensor)
        library.advance(token)

    library.start(budget)
    for token in ids:
        np.copyto(logits, fresh)
        yield timed(partial(step, token))[1]


def finding(library, ids, budget):
    """Seconds to fill a bitmask, without writing logits."""
    library.start(budget)
    for token in ids:
        yield timed(library.find)[1]
        library.advance(token)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schema", type=Path, help="(default: that of infer-prof mask)")
    parser.add_argument("--budget", type=int, default=50)
    parser.add_argument("--outputs", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)
    constraint = Constraint.of_schema(args.schema or SCHEMA)
    model, tokenizer = infer_prof.load(args.model), transformers.AutoTokenizer.from_pretrained(args.model)
    prompt, stop = model.chat(constraint.request), tokenizer.eos_token_id

    fastest_writer(model.vocab_size)
    rows, texts = {}, []
    for kind in (Ours, Xgrammar, Llguidance):
        library, tokenizer_s = timed(partial(kind, tokenizer, model.vocab_size, stop))
        library.compile(constraint.given)
        outputs = [generate(library, model, prompt, args.budget, stop, seed) for seed in range(args.outputs)]
        valid = [text for text in map(model.decode, outputs) if constraint.accepts(text)]
        texts += valid
        rows[library] = {
            "tokenizer": tokenizer_s,
            "valid": len(valid),
            "compile": [],
            "first": [],
            "later": [],
            "find": [],
        }

    # llguidance allows only the tokenizer's own spelling of forced text, so all replay that.
    replays = [tokenizer.encode(json.dumps(json.loads(text)), add_special_tokens=False) for text in texts]
    fresh = np.random.default_rng(0).standard_normal((1, model.vocab_size), np.float32)
    for _ in range(COMPILES):
        for library, row in rows.items():
            row["compile"].append(timed(partial(library.compile, constraint.given))[1])
            row["first"] += replay(library, replays[0], max(args.budget, len(replays[0])), fresh)
    for ids in replays * REPLAYS:
        for library, row in rows.items():
            row["later"] += replay(library, ids, max(args.budget, len(ids)), fresh)
            row["find"] += finding(library, ids, max(args.budget, len(ids)))

    print(f"{model.name}, {model.vocab_size:,} tokens, budget {args.budget}, {len(replays)} outputs replayed\n")
    titles = (
        "tokenizer, ms",
        "compile, ms",
        "step, µs: median",
        "mean",
        "mean in the first output",
        "bitmask alone, median",
    )
    print("| |", " | ".join(titles), "| valid within the budget |\n" + "|---" * 8 + "|")
    for library, row in rows.items():
        version = infer_prof.__version__ if isinstance(library, Ours) else importlib.metadata.version(library.name)
        steps_s = (statistics.median(row["later"]), statistics.fmean(row["later"]), statistics.fmean(row["first"]))
        cells = (
            f"{library.name} {version}",
            *(f"{seconds * 1e3:.1f}" for seconds in (row["tokenizer"], statistics.median(row["compile"]))),
            *(f"{seconds * 1e6:.1f}" for seconds in steps_s),
            f"{statistics.median(row['find']) * 1e6:.1f}",
            f"{row['valid']} of {args.outputs}",
        )
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
