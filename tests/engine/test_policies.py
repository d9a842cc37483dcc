"""The engine's KV policies and torch's, which were written apart, against each other and against transformers."""

import json
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, _core
from infer_prof.engine import kv_policy
from infer_prof.models import E2B, builtin
from support import tiny
from support.compare import F16_CACHE_TOLERANCE, F32_TOLERANCE, error, random_ids
from support.kv_backends import TORCH, assert_same_entries, compressed, full_layers, opened
from support.peers import require

# Neither ends at a maintenance point, and the continuation crosses four.
CONTEXT, MORE = random_ids(203), random_ids(135, seed=1)
SPG = "spg:keep=0.7,recent=20,pool=5,magnitude=0.75,requantise_age=70,high=0.25,mid=0.5"
EVICTING = (
    "window:keep=0.25",
    "window:keep=0.4,sinks=0,every=20",
    "window:keep=0.3,trim=false",
    "snapkv:keep=0.5",
    "snapkv:keep=0.2,window=8,pool=1",
    "random:keep=0.5",
    "random:keep=0.3,sinks=1,recent=5,seed=7",
)
QUANTISING = ("quant:bits=8", "quant:bits=4", "quant:bits=2,residual=0,every=25", SPG, "spg:keep=1")
MIB = 1 << 20
MANUAL = Path(__file__).parents[2] / "docs/kv-policies.md"
both = pytest.mark.parametrize("runtime", ["native", TORCH])


@pytest.fixture(scope="module")
def backend(tiny_folder):
    with ExitStack() as stack:
        yield cache(lambda runtime, name: stack.enter_context(opened(runtime, tiny_folder(name))))


@pytest.fixture(scope="module")
def under(backend):
    """(runtime, model, policy) -> a cache of CONTEXT, from a prefill that all share."""

    @cache
    def context(runtime, name):
        return backend(runtime, name).prefill(CONTEXT, [kv_policy.parse("snapkv")])

    return lambda runtime, name, text: context(runtime, name).compress(kv_policy.parse(text)).cache


def test_the_manual_gives_each_policy_its_real_defaults():
    rows = [line.split("|") for line in MANUAL.read_text(encoding="utf-8").splitlines() if line.startswith("| `")]
    listed = {row[1].strip("` "): dict(re.findall(r"`(\w+)=([\w.]+)`", row[2])) for row in rows}
    for name in kv_policy.names():
        assert {key: json.loads(value) for key, value in listed[name].items()} == kv_policy.parse(name).options


def test_every_policy_is_covered():
    assert {kv_policy.parse(text).name for text in ("none", *EVICTING, *QUANTISING)} == set(kv_policy.names())


@pytest.mark.slow
@pytest.mark.parametrize("text", ["none", *EVICTING, *QUANTISING])
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_native_and_torch_agree(under, name, text):
    native, peer = under("native", name, text), under(TORCH, name, text)
    assert_same_entries(native, peer)
    actual, wanted = native.feed_all(MORE), peer.feed_all(MORE)
    assert_same_entries(native, peer)
    assert native.position == peer.position == len(CONTEXT + MORE)
    if text == "none" or text in EVICTING:
        # Among a few dozen entries, one that rounds the other way weighs more than in a whole cache.
        assert error(actual, wanted) < (1 if text == "none" else 2) * F16_CACHE_TOLERANCE
    else:
        # A key that differs in its last bit can round to the next quant, so their gap follows the quants' step.
        cost = np.linalg.norm(wanted - under(TORCH, name, "none").feed_all(MORE))
        assert np.linalg.norm(actual - wanted) < (0.5 if text == "quant:bits=8" else 0.2) * cost


@pytest.mark.slow
@pytest.mark.parametrize("text", QUANTISING)
@pytest.mark.parametrize("name", ["llama", "llama_odd"])
def test_the_same_keys_and_values_get_the_same_quants(backend, tiny_folder, name, text):
    """The first layer's depend only on their own tokens, so torch's store can be given the engine's, bit for bit."""
    torch = require("torch")
    from infer_prof.runtimes.torch.kv.cache import PolicyCache

    engine, policy = infer_prof.load(tiny_folder(name), threads=1)._engine, kv_policy.parse(text)
    exact, session = engine.session(), engine.session(policy.to_json())
    for each in (exact, session):
        each.feed(CONTEXT, 16)
        each.feed(MORE, 16)
    keys, values = (torch.from_numpy(side)[None] for side in exact.kv_entries(0)[2:])
    store = PolicyCache(require("transformers").LlamaConfig(num_hidden_layers=1))
    for span in (slice(len(CONTEXT)), *(slice(at, at + 1) for at in range(len(CONTEXT), exact.position))):
        store.update(keys[:, :, span], values[:, :, span], 0)
        store.end_pass(policy)
    for actual, wanted in zip(session.kv_entries(0), store.owners[0].entries(), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 3, 64])
@pytest.mark.parametrize("text", ["window", "snapkv", "random", "quant", "spg:requantise_age=0"])
def test_they_agree_on_contexts_shorter_than_what_is_protected(backend, text, length):
    native, peer = (compressed(backend(runtime, "gemma4"), CONTEXT[:length], text) for runtime in ("native", TORCH))
    for each in (native, peer):
        each.feed(MORE[:130])
    assert_same_entries(native, peer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_k_eq_v", "qwen2_sliding", "llama_odd"])
def test_they_agree_on_other_kinds_of_attention(under, name):
    native, peer = (under(runtime, name, "snapkv:keep=0.5") for runtime in ("native", TORCH))
    assert error(native.feed_all(MORE), peer.feed_all(MORE)) < F16_CACHE_TOLERANCE
    assert_same_entries(native, peer)


@pytest.mark.slow
@both
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_window_is_transformers_under_the_same_mask(under, runtime, name):
    torch, kept, sinks = require("torch"), len(CONTEXT) // 4, 4
    query = np.arange(len(CONTEXT + MORE))[:, None]
    key, trimmed_at = query.T, np.maximum(query // 32 * 32, len(CONTEXT))
    visible = (query < len(CONTEXT)) | (key < sinks) | (key >= trimmed_at - (kept - sinks))
    masks = {
        kind: torch.from_numpy(np.where(allowed & (key <= query), 0, -np.inf)).float()[None, None]
        for kind, allowed in ((tiny.F, visible), (tiny.S, key > query - tiny.WINDOW))
    }
    mask = masks if name == "gemma4" else masks[tiny.F]
    wanted = tiny._forward(tiny.reference(name), CONTEXT + MORE, attention_mask=mask, use_cache=False).logits[0]
    wanted = wanted[len(CONTEXT) :].numpy()
    assert error(under(runtime, name, "window:keep=0.25").feed_all(MORE), wanted) < F32_TOLERANCE
    assert error(under(runtime, name, "window:keep=0.25,trim=false").feed_all(MORE), wanted) > 10 * F32_TOLERANCE


@both
@pytest.mark.parametrize("policy", ["window", "snapkv", "random"])
def test_keeping_everything_is_none(under, runtime, policy):
    kept, plain = under(runtime, "gemma4", f"{policy}:keep=1"), under(runtime, "gemma4", "none")
    for start in range(0, 24, 3):
        np.testing.assert_array_equal(kept.feed_all(MORE[start : start + 3]), plain.feed_all(MORE[start : start + 3]))
    assert_same_entries(kept, plain)


@pytest.mark.slow
@both
@pytest.mark.parametrize("text", ["window", "snapkv:keep=0.5", "quant", SPG])
def test_scoring_in_chunks_is_decoding_token_by_token(under, runtime, text):
    whole = under(runtime, "gemma4", text)
    stepped, ids = whole.fork(), MORE[:30]
    actual, wanted = whole.feed_all(ids), np.stack([stepped.feed([token]) for token in ids])
    assert_same_entries(whole, stepped)
    if runtime == "native" and "every" in kv_policy.parse(text).options:
        np.testing.assert_array_equal(actual, wanted)
    assert error(actual, wanted) < F32_TOLERANCE


@both
def test_a_scored_prefill_has_the_perplexity_of_transformers(backend, runtime):
    ids = CONTEXT + MORE
    torch, context = require("torch"), backend(runtime, "llama").prefill(ids, [], score=True)
    wanted = tiny._forward(tiny.reference("llama"), ids, labels=torch.tensor([ids])).loss.item()
    assert context.nll / (len(ids) - 1) == pytest.approx(wanted, rel=1e-4)
    assert (context.seconds, context.peak_bytes) == (None, None)


@both
def test_generating_is_greedy_stops_and_leaves_the_snapshot(under, runtime):
    snapshot = under(runtime, "llama", "snapkv:keep=0.5")
    made = snapshot.fork().generate(MORE[:3], 6)
    ids, arrivals_s = made.ids, made.arrivals_s
    assert ids == snapshot.fork().feed_all(MORE[:3] + ids[:-1])[2:].argmax(1).tolist()
    assert len(arrivals_s) == 6 and arrivals_s == sorted(arrivals_s)
    assert snapshot.position == len(CONTEXT)
    stopped = snapshot.generate(MORE[:3], 6, {ids[2]}).ids
    assert stopped == ids[: ids.index(ids[2]) + 1]
    assert snapshot.position == len(CONTEXT) + 2 + len(stopped)


@both
def test_bad_feeds_are_refused(under, runtime):
    held = under(runtime, "llama", "window")
    too_long = "context of 2048" if runtime == "native" else "context holds 2048"
    for ids, words in (([], "empty"), ([512], "511"), ([1] * 1900, too_long)):
        with pytest.raises(InferProfError, match=words):
            held.feed(ids)
    assert held.position == len(CONTEXT)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["none", "window", "snapkv", "random", "quant:bits=2", "spg"])
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_kv_bytes_is_what_the_allocator_gets_back(tiny_folder, name, text):
    model = infer_prof.load(tiny_folder(name), threads=1)
    for feeds in ([CONTEXT * 3], [CONTEXT * 3, MORE]):
        session = model.session(kv=text)
        for ids in feeds:
            session.feed(ids)
        claimed, before = session.kv_bytes, _core.heap_bytes()[0]
        assert claimed == sum(layer["bytes"] for layer in session._core.kv_layers())
        del session
        # The rest is the list of the layers themselves.
        assert 0 <= before - _core.heap_bytes()[0] - claimed < 4096


def test_native_peaks_follow_the_policy_and_leave_out_other_caches(backend):
    policies = [kv_policy.parse(text) for text in ("none", "window:keep=0.1")]
    context = backend("native", "llama").prefill(CONTEXT * 8, policies)
    plain, small = (context.compress(policy) for policy in policies)
    assert min(context.peak_bytes, small.peak_bytes) >= plain.cache.kv_bytes
    for each in (plain.cache, small.cache):
        each.generate([1], 3)
        assert each.kv_bytes <= each.peak_bytes < 1.5 * each.kv_bytes
    assert small.cache.peak_bytes < plain.cache.peak_bytes / 4


@pytest.mark.slow
def test_the_attention_shapes_of_e2b_hold_30_mib_at_4096_tokens(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "hidden_size_per_layer_input": 0}
    # Query heads take time, and no place in the cache.
    (tmp_path / "config.json").write_text(json.dumps(builtin.CONFIGS[E2B] | small | {"num_attention_heads": 1}))
    with opened("native", tmp_path, random_weights=True) as native:
        context = native.prefill(random_ids(4096, 64), [])
        plain, quarter = (context.compress(kv_policy.parse(text)).cache for text in ("none", "window:keep=0.25"))
    assert (len(plain.layers()), full_layers(plain)) == (15, [4, 9, 14])
    # A sliding layer's ring is up to two pages of 128 positions longer than its window: 3 MiB in all.
    assert 30 * MIB <= plain.kv_bytes < 33.1 * MIB
    assert plain.kv_bytes - quarter.kv_bytes == pytest.approx(18 * MIB, abs=MIB)


@pytest.mark.parametrize("text", ["snapkv:keep=0.4", "window:keep=0.1", SPG])
def test_sessions_and_generate_compress_as_the_first_feed_returns(under, tiny_llama, text):
    model, wanted = infer_prof.load(tiny_llama, threads=1), under("native", "llama", text)
    session, plain = model.session(kv=text), model.session()
    first = session.feed(CONTEXT)
    np.testing.assert_array_equal(first, plain.feed(CONTEXT))
    assert (session.position, session.kv_bytes) == (len(CONTEXT), wanted.kv_bytes)
    assert session.kv_bytes < plain.kv_bytes
    ids = [int(first.argmax())]
    ids += wanted.generate(ids, 39).ids
    assert model.generate(CONTEXT, 40, kv=text, stop_ids=()) == ids != model.generate(CONTEXT, 40, stop_ids=())
