"""Prompters and data files for the tests of the KV tasks."""

import json
from functools import cache

import tokenizers
from infer_prof.commands.kv import tasks
from infer_prof.models import Tokenizer
from infer_prof.models.text.tokenizer import Backend
from tokenizers import decoders, models, pre_tokenizers, trainers

from support import tiny_tokenizers


@cache
def prompter(style="llama", context_length=None):
    """`llama` has a chat template. `gemma` has none, and `spaced` puts a space before each text, as Llama 2's does."""
    if style == "llama":
        backend = Backend(tiny_tokenizers.llama_style(2000))
        tokenizer = Tokenizer(backend, 0, {"bos_token": tiny_tokenizers.LLAMA_SPECIAL[0]})
        return tasks.Prompter(tokenizer, tiny_tokenizers.LLAMA_TEMPLATE, context_length)
    if style == "gemma":
        return tasks.Prompter(Tokenizer(Backend(tiny_tokenizers.gemma_style(2000)), 2, {}), None, context_length)
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(show_progress=False, vocab_size=2000, initial_alphabet=alphabet)
    backend.train_from_iterator(tiny_tokenizers.CORPUS, trainer)
    return tasks.Prompter(Tokenizer(Backend(backend), None, {}), None, context_length)


def task(text, **defaults):
    (only,) = tasks.sweep(text, **defaults)
    return only


def samples(text, style="llama", seed=42, **defaults):
    made = task(text, **defaults)
    return [made.sample(prompter(style), seed, index) for index in range(made.count)]


def decode(ids, style="llama"):
    return prompter(style).tokenizer.decode(ids)


def record(number, dataset="qasper", **changes):
    context = " ".join(f"Line {line} of café paper {number}.\u2028" for line in range(60))
    return {
        **{"input": f"What is in paper {number}?", "context": context, "answers": [f"lines {number}", "text"]},
        **{"length": 360, "dataset": dataset, "language": "en", "all_classes": None, "_id": f"id{number}"},
        **changes,
    }


def json_lines(records):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in records)
