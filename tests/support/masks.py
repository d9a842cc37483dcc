"""Looks at a mask only as a user can: through the logits that it leaves."""

from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "hobbies": {"type": "array", "items": {"type": "string"}, "minItems": 1},
    },
    "required": ["name", "age", "hobbies"],
}
END = 256


@cache
def byte_tokenizer():
    """Each id is its byte, and `END` follows them."""
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def allowed(fsm, state, remaining):
    logits = np.zeros((1, fsm.vocab_size), np.float32)
    fsm.apply(logits, [state], [remaining])
    return set(np.flatnonzero(logits[0] == 0).tolist())


def walks(fsm, budgets, rng, bias=0.0):
    """One random output for each budget, without its stop id."""
    outputs = [[] for _ in budgets]
    rows, states, remaining = np.arange(len(budgets)), np.zeros(len(budgets), np.int64), np.array(budgets)
    while len(rows):
        logits = (rng.gumbel(size=(len(rows), fsm.vocab_size)) + bias).astype(np.float32)
        tokens = fsm.argmax(logits, states, remaining)
        goes_on = ~np.isin(tokens, [-1, *fsm.stop_ids])
        rows, states, remaining, tokens = (each[goes_on] for each in (rows, states, remaining, tokens))
        for row, token in zip(rows, tokens.tolist(), strict=True):
            outputs[row].append(token)
        states, remaining = fsm.advance(states, tokens, remaining), remaining - 1
    return outputs


def spells(fsm, ids):
    """Whether the mask lets exactly these tokens be an output."""
    state = 0
    for used, token in enumerate(ids):
        if token not in allowed(fsm, state, len(ids) - used):
            return False
        (state,) = fsm.advance([state], [token], [len(ids) - used])
    return fsm.reaches([state], [0])[0]
