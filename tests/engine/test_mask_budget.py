"""The budget of a schema's automaton, against plain searches over its edges, and the count of what it overrides."""

import json
import random
from contextlib import suppress

import infer_prof
import numpy as np
import pytest
from infer_prof import Automaton, BudgetWarning, InferProfError, _core
from infer_prof.engine.masking.tokens import Vocabulary
from support.masks import PERSON, allowed, byte_tokenizer, walks
from support.peers import require
from support.schemas import random_document

AMPLE = 10_000


def awkward_pieces(rng, schema):
    """Cuts of the schema's own outputs, so that tokens span values and detours pay. Some bytes are no tokens."""
    fsm = Automaton.from_schema(schema, byte_tokenizer())
    bias = [2.0 * (chr(byte) in '",:[]{}') + 3.0 * (32 <= byte < 127) for byte in range(257)]
    texts = [bytes(ids) for ids in walks(fsm, fsm.min_budget + np.arange(0, 40, 4), np.random.default_rng(0), bias)]
    starts = [(text, rng.randrange(len(text))) for text in texts for _ in range(8)]
    singles = {bytes([byte]) for byte in b"".join(texts) if rng.random() < 0.95}
    return sorted(singles | {text[start : start + rng.randint(2, 7)] for text, start in starts})


@pytest.mark.slow
def test_a_token_is_allowed_exactly_if_its_successor_is_near_enough():
    rng, checked = random.Random(1), 0
    for number in range(200):
        schema = random_document(rng) if number % 8 else PERSON
        with suppress(InferProfError):
            pieces = awkward_pieces(rng, schema)
            vocabulary = Vocabulary(_core.Vocabulary([*pieces, b""]), (len(pieces),), strips_space=False)
            # One is only asked, and its twin visits every state and searches back from the goals.
            asked, twin = (Automaton._of_schema(schema, vocabulary) for _ in range(2))
            distances = twin._core.survey(1 << 22)[0]
            assert asked.min_budget == distances[0], schema
            for slack in (0, 1, 3, 12):
                ours, theirs, left = 0, 0, asked.min_budget + slack
                while valid := sorted(allowed(twin, theirs, AMPLE) - {len(pieces)}):
                    nexts = twin.advance([theirs] * len(valid), valid, [AMPLE] * len(valid))
                    fitting = [token for token, state in zip(valid, nexts, strict=True) if distances[state] < left]
                    assert allowed(asked, ours, left) == {*fitting, *[len(pieces)] * int(distances[theirs] == 0)}, (
                        schema
                    )
                    if not fitting:
                        break
                    token = rng.choice(fitting)
                    ours, theirs = asked.advance([ours], [token], [left])[0], nexts[valid.index(token)]
                    left, checked = left - 1, checked + 1
    assert checked > 1500


def test_the_smallest_budget_may_take_a_longer_text():
    pieces = [*(bytes([byte]) for byte in range(128)), b'{"note":"', b'!","id":7}', b""]
    schema = {"properties": {"note": {"type": "string"}, "id": {"type": "integer"}}, "required": ["id"]}
    fsm = Automaton._of_schema(schema, Vocabulary(_core.Vocabulary(pieces), (130,), strips_space=False))
    assert (fsm.min_budget, allowed(fsm, 0, 2), allowed(fsm, 0, 1)) == (2, {128}, set())


def test_an_automaton_too_large_to_visit_still_masks():
    item = {"type": "string", "maxLength": 10**6}
    fsm = Automaton.from_schema({"type": "array", "items": item, "minItems": 300, "maxItems": 10**9}, byte_tokenizer())
    assert fsm.min_budget == 1 + 3 * 300
    assert len(json.loads(bytes(walks(fsm, [fsm.min_budget + 9], np.random.default_rng(0))[0]))) >= 300
    with pytest.raises(InferProfError, match="too large"):
        fsm._core.survey(1 << 20)


@pytest.mark.slow
def test_a_search_that_gives_up_says_so_and_keeps_the_guarantee():
    def level(number):
        inner = {"$ref": f"#/$defs/{number + 1}"}
        return {"anyOf": [{"properties": {name: inner}, "required": [name]} for name in "abcdef"]}

    schema = {"$ref": "#/$defs/0", "$defs": {str(number): level(number) for number in range(14)} | {"14": {"const": 1}}}
    fsm, budget = Automaton.from_schema(schema, byte_tokenizer()), len('{"a":}') * 14 + 1
    with pytest.raises(InferProfError, match="too many ways"):
        _ = fsm.min_budget
    # To rule out a space here would take the same search, so only what is known to fit is allowed.
    state = fsm.advance([0], [ord("{")], [budget])
    assert allowed(fsm, state[0], budget - 1) == {ord('"')}
    for left, byte in enumerate((b'"c":' + b'{"f":' * 13 + b"1" + b"}" * 14), 1):
        state = fsm.advance(state, [byte], [budget - left])
    assert fsm.reaches(state, [0]) == [True]


def overrides_by_hand(fsm, logits_after, ids, budget):
    state, count = 0, 0
    for used, token in enumerate(each for each in ids if each not in fsm.stop_ids):
        (wanted,) = fsm.argmax(logits_after(ids[:used])[None], [state], [AMPLE])
        count += wanted not in allowed(fsm, state, budget - used)
        (state,) = fsm.advance([state], [token], [budget - used])
    return count


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_generate_counts_the_choices_that_the_budget_ruled_out(tiny_llama, temperature, recwarn):
    model = infer_prof.load(tiny_llama, threads=1)
    fsm, prompt = Automaton.from_schema(PERSON, model), model.encode("The")
    with pytest.warns(BudgetWarning, match="ruled out the model's choice") as caught:
        ids = model.generate(prompt, fsm.min_budget + 3, mask=fsm, temperature=temperature)
    count = overrides_by_hand(fsm, lambda done: model.session().feed(prompt + done), ids, fsm.min_budget + 3)
    assert type(ids) is list and model.budget_overrides == count > 0 and f"at {count} " in str(caught[0].message)
    model.generate(prompt, 30, mask=Automaton.from_schema({"enum": ["yes", "no"]}, model), temperature=temperature)
    assert model.budget_overrides == 0 and not recwarn.list


def test_the_processor_counts_them_for_each_row():
    torch = require("torch")
    fsm = Automaton.from_regex("a+b", byte_tokenizer(), stop_ids=[256])
    processor, ids = infer_prof.MaskLogitsProcessor(fsm, 3), torch.zeros((2, 1), dtype=torch.int64)
    scores = torch.zeros(2, 257)
    scores[0, ord("a")] = scores[1, ord("b")] = 1
    with pytest.warns(BudgetWarning):
        for _ in range(4):
            ids = torch.cat([ids, processor(ids, scores).argmax(dim=1, keepdim=True)], dim=1)
    assert ids[:, 1:].tolist() == [[*b"aab", 256], [*b"ab", 256, 256]] and processor.budget_overrides == [1, 0]
