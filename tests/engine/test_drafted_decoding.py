"""Drafted decoding gives plain greedy's tokens. Each case also shows that drafts were both accepted and rejected."""

import random
from functools import cache

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError
from infer_prof.commands.draft.prompts import PROMPTS
from infer_prof.engine import drafters, kv_policy
from support import tiny
from support.drafts import replay

FIXED = "ngram:max_ngram=3,max_draft=15,adaptive=off"
PAGE = 128


@pytest.fixture(scope="module")
def loaded(tiny_folder):
    return cache(lambda name, weights=None: infer_prof.load(tiny_folder(name), threads=1, weights=weights))


def ids(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(512) for _ in range(count)]


def run(model, prompt, new_tokens, draft=FIXED, **settings):
    """The tokens, and (drafted, accepted) for each pass."""
    decoder = model._engine.decoder(new_tokens=new_tokens, draft=model._drafting(drafters.parse(draft)), **settings)
    output, passes = decoder.prefill([prompt]), []
    while not decoder.done:
        before = decoder.draft_counts
        output += decoder.step()
        passes.append(tuple(decoder.draft_counts[key] - before[key] for key in ("drafted", "accepted")))
    return output, passes


def assert_mixed(passes, least=3):
    assert sum(accepted > 0 for _, accepted in passes) >= least
    assert sum(drafted > accepted for drafted, accepted in passes) >= least


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma4", "mistral"])
def test_across_the_wrap_of_a_sliding_ring(name, loaded):
    """A ring holds at most three pages here, so these positions go round it twice."""
    model, prompt = loaded(name), ids(100)
    plain = model.generate(prompt, 6 * PAGE, stop_ids=())
    output, passes = run(model, prompt, 6 * PAGE)
    assert output == plain
    assert passes == replay(prompt, plain, 3, 15)
    assert_mixed(passes)
    position, undone = len(prompt), set()
    for drafted, accepted in passes:
        if (position + drafted) // PAGE > (position + accepted) // PAGE:
            undone.add((position + drafted) // PAGE)
        position += accepted + 1
    assert len(undone - {1, 2}) >= 2, "rejected drafts must reach into pages that are being used again"
    assert model.generate(prompt, 6 * PAGE, stop_ids=(), draft="ngram") == plain


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bf16", "q8_0", "q4_0", "q4_k_m"])
def test_with_converted_weights(weights, loaded):
    model, prompt = loaded("gemma4", weights), ids(100)
    output, passes = run(model, prompt, 200)
    assert output == model.generate(prompt, 200, stop_ids=())
    assert_mixed(passes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma4"])
@pytest.mark.parametrize("policy", [*kv_policy.names(), "quant:bits=2"])
def test_with_each_kv_policy(policy, name, loaded):
    model, prompt = loaded(name), ids(300)
    plain = model.generate(prompt, 250, stop_ids=(), kv=policy)
    output, passes = run(model, prompt, 250, kv=kv_policy.parse(policy).to_json())
    assert output == plain
    assert_mixed(passes)
    assert model.generate(prompt, 250, stop_ids=(), kv=policy, draft="ngram") == plain


@pytest.mark.parametrize("kv", [None, "window"])
@pytest.mark.parametrize("budget", [5, 6, 23, 150])
def test_with_a_mask(budget, kv, loaded):
    """Each state allows other tokens, so drafts are often forbidden, and the budget forces the last few."""
    rng = random.Random(3)
    edges = [(state, token, rng.randrange(3)) for state in range(3) for token in rng.sample(range(10, 18), 5)]
    edges += [(state, 20 + state, state + 1) for state in range(2, 5)] + [
        (0, 20, 1),
        (1, 21, 2),
        (3, 10, 0),
        (4, 10, 0),
    ]
    edges = [(state, token, min(after, state + 1)) for state, token, after in edges]
    mask = infer_prof.Automaton(np.array(edges), goals=[5], vocab_size=512)
    model, prompt = loaded("gemma4"), [rng.randrange(10, 25) for _ in range(120)]
    plain = model.generate(prompt, budget, stop_ids=(), mask=mask, kv=kv)
    state, following = 0, {(state, token): after for state, token, after in edges}
    for token in plain:
        state = following[state, token]
    assert state == 5
    for draft in ("ngram", FIXED):
        assert model.generate(prompt, budget, stop_ids=(), mask=mask, kv=kv, draft=draft) == plain
    if budget > 100:
        assert_mixed(run(model, prompt, budget, mask=mask._core)[1])


def test_the_limit_and_the_context_end_inside_a_draft(tmp_path):
    """This model says one token for ever, so every draft is accepted."""
    folder = tiny.save(tiny.build("gemma4_moe", max_position_embeddings=160), tmp_path)
    model, prompt = infer_prof.load(folder, threads=1), ids(100)
    plain = model.generate(prompt, 61, stop_ids=())
    assert (15, 15) in replay(prompt, plain, 3, 15)
    for limit in (0, 1, 2, 3, *range(40, 62, 3)):
        assert model.generate(prompt, limit, stop_ids=(), draft=FIXED) == plain[:limit]
    with pytest.raises(InferProfError, match="context holds 160"):
        model.generate(prompt, 62, draft=FIXED)


@pytest.mark.slow
def test_on_real_weights_with_a_stop_id_inside_a_draft(smollm2):
    model = infer_prof.load(smollm2, threads=1)
    quote = next(prompt.text for prompt in PROMPTS if prompt.name == "quote")
    text = quote[: quote.index(" Passengers")]
    prompt = model.chat(text)
    plain = model.generate(prompt, 20)
    assert model.decode(plain).startswith("The ferry to Marrow Island leaves from the north pier")
    output, passes = run(model, prompt, 20)
    assert output == plain
    assert len(passes) <= 5
    (stop,) = model.encode(" north")
    stopped, passes = run(model, prompt, 20, stop_ids=[stop])
    assert stopped == plain[: plain.index(stop) + 1]
    assert passes[-1][1] > 1
    assert model.generate(prompt, 20, stop_ids=[stop], draft="ngram") == stopped


def test_adaptive_drafting_holds_back_where_drafts_fail(loaded):
    model, prompt = loaded("llama"), ids(400)
    fixed, adaptive = (sum(drafted for drafted, _ in run(model, prompt, 200, draft)[1]) for draft in (FIXED, "ngram"))
    assert adaptive < fixed / 3


def test_sampling_with_a_draft_is_refused(loaded):
    with pytest.raises(InferProfError, match=r"(?i)greedy|temperature"):
        loaded("llama").generate([1, 2], 4, temperature=0.7, draft="ngram")
