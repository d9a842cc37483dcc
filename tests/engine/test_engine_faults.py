"""The engine under threads, forks, damaged weights, long use and long prompts."""

import gc
import json
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import infer_prof
import numpy as np
import psutil
import pytest
from infer_prof import InferProfError, _core
from support import tiny
from support.folders import change_tensors, copy_with

NARROW = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "max_position_embeddings": 8192}


def narrow_model(folder, name, threads=1):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS[name] | NARROW))
    return infer_prof.load(folder, random_weights=True, threads=threads)


def test_several_threads_on_one_model_get_what_each_gets_alone(tmp_path):
    model = narrow_model(tmp_path, "gemma4", threads=2)

    def work(seed):
        ids = np.random.default_rng(seed).integers(512, size=20 + seed).tolist()
        session = model.session()
        logits = [session.feed(part).tolist() for part in (ids, [1], [2])]
        model.threads = 1 + seed % 2
        return logits, model.generate(ids, 4, temperature=1.0, seed=seed, stop_ids=())

    alone = [work(seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(24))) == alone


def test_several_threads_on_one_session_take_turns(tmp_path):
    model = narrow_model(tmp_path, "llama")
    shared, alone = model.session(), model.session()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.feed, [[7] * 8] * 40))
    for _ in range(40):
        alone.feed([7] * 8)
    assert shared.position == 320 and np.array_equal(shared.feed([1]), alone.feed([1]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_forked_child_goes_on_with_the_model(is_busy, tmp_path):
    """Neither the engine's workers nor a thread that is inside a call come along."""
    model, stop = narrow_model(tmp_path, "llama", threads=2), threading.Event()
    wanted, session = model.generate([1, 2, 3], 4, stop_ids=()), model.session()
    session.feed([1, 2])

    def keep_busy():
        while is_busy and not stop.is_set():
            model.session().feed([5] * 300)

    def in_child():
        assert session.feed([3]).argmax() == wanted[0] and model.generate([1, 2, 3], 4, stop_ids=()) == wanted
        model.threads = 3

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=in_child)
                child.start()
                child.join(30)
                status = child.exitcode
                child.kill()
                assert status == 0
        finally:
            stop.set()
        busy.result()
    assert session.feed([3]).argmax() == wanted[0]


@pytest.mark.parametrize(
    ("tensor", "value", "place"),
    [
        ("model.layers.0.self_attn.o_proj.weight", "nan", "layer 0"),
        ("model.layers.1.mlp.down_proj.weight", "inf", "layer 1"),
        # Finite, but its values overflow the 16-bit cache.
        ("model.layers.2.self_attn.v_proj.weight", "1e9", "layer 2"),
        ("model.embed_tokens.weight", "nan", "embedding"),
        ("lm_head.weight", "nan", "head"),
    ],
)
@pytest.mark.parametrize("weights", [None, "q8_0"])
def test_non_finite_logits_name_where_they_began(tensor, value, place, weights, tiny_llama, tmp_path):
    folder = change_tensors(copy_with(tiny_llama, tmp_path / "model"), lambda each: each[tensor][5].fill_(float(value)))
    model = infer_prof.load(folder, threads=1, weights=weights)
    for call in (lambda: model.session().feed([4, 5, 6]), lambda: model.generate([4, 5, 6], 2)):
        with pytest.raises(InferProfError, match=f"not finite.*{place}"):
            call()


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_sessions(tmp_path):
    model = narrow_model(tmp_path, "gemma4")

    def held_bytes_after(sessions):
        for index in range(sessions):
            session = model.session(kv=(None, "snapkv:keep=0.5", "quant:bits=4")[index % 3])
            session.feed(range(1 + index % 40))
            model.generate([1], 2)
        del session
        gc.collect()
        return np.array([_core.heap_bytes()[0], psutil.Process().memory_info().rss])

    before = held_bytes_after(120)
    heap_bytes, resident_bytes = held_bytes_after(1000) - before
    # One byte a session would show in the first. A session's cache has over 50 kB.
    assert heap_bytes < 1000 and resident_bytes < 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_ten_times_the_prompt_takes_no_more_than_it_must(name, tmp_path):
    """Only full attention may grow with the square, only the cache with the length, and a sliding cache not at all."""

    def measure(tokens):
        model = narrow_model(tmp_path, name)
        held_bytes = _core.heap_bytes()[0]
        _core.reset_heap_peak()
        decoder = model._engine.decoder()
        decoder.record = True
        decoder.prefill([[index % 512 for index in range(tokens)]])
        scratch_bytes = _core.heap_bytes()[1] - held_bytes - decoder.kv_bytes
        (laps,) = decoder.take_laps()
        attention = sum(lap["flops"] for lap in laps if lap["component"] == "attention")
        return np.array([attention, sum(lap["flops"] for lap in laps) - attention, decoder.kv_bytes, scratch_bytes])

    gc.collect()
    attention, rest, cache, scratch = measure(5120) / measure(512)
    assert attention == pytest.approx(100 if name == "llama" else 10, rel=0.05)
    assert rest == pytest.approx(10, rel=0.05)
    assert cache == pytest.approx(10 if name == "llama" else 1, rel=0.05)
    assert scratch < 2
