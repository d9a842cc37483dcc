"""`load`, `Model` and `Session`."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError
from support import tiny
from support.compare import F32_TOLERANCE, random_ids
from support.folders import change_json, copy_with
from support.peers import require
from testbed.smollm2 import SMOLLM2

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def model(tiny_llama):
    return infer_prof.load(tiny_llama, threads=1)


def greedy_by_transformers(reference, ids, new_tokens):
    ids_tensor = require("torch").tensor([ids])
    return reference.generate(ids_tensor, max_new_tokens=new_tokens, do_sample=False)[0, len(ids) :].tolist()


@pytest.mark.slow
def test_smollm2_by_hub_id_gives_transformers_greedy_text(smollm2):
    transformers = require("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype="float32")
    model = infer_prof.load(SMOLLM2)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    plain = tokenizer.encode("The capital of France is")
    assert (model.chat(question), model.encode("The capital of France is")) == (chat, plain)
    for ids in (plain, chat):
        generated, wanted = model.generate(ids, new_tokens=24), greedy_by_transformers(reference, ids, 24)
        assert generated == wanted
        assert "Paris" in model.decode(generated) == tokenizer.decode(wanted)
    assert model.decode(generated).endswith("<|im_end|>")
    assert model.decode(generated, skip_special=True) == tokenizer.decode(wanted, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["gemma4", "llama"])
def test_greedy_decoding_past_the_window(name, tiny_folder):
    """Random weights give near ties, so a token may be any whose logit is within rounding of the best."""
    generated = infer_prof.load(tiny_folder(name)).generate(PROMPT, 40, stop_ids=())
    logits = tiny.logits(tiny.reference(name), PROMPT + generated)[len(PROMPT) - 1 : -1]
    assert (logits.max(axis=1) - logits[np.arange(40), generated]).max() < F32_TOLERANCE


def test_generation_ends_with_the_first_stop_id(model, tiny_llama, tmp_path):
    free = model.generate(PROMPT, 20, stop_ids=())
    stop = free[5]
    stopped = free[: free.index(stop) + 1]
    assert model.generate(PROMPT, 20, stop_ids=[stop]) == stopped
    folder = copy_with(tiny_llama, tmp_path / "model")
    change_json(folder / "generation_config.json", eos_token_id=[511, stop])
    assert infer_prof.load(folder).generate(PROMPT, 20) == stopped
    assert [model.generate(PROMPT, count) for count in (0, 1)] == [[], free[:1]]


def test_a_seed_fixes_the_sample(model):
    first, again, other = (model.generate(PROMPT, 16, temperature=1.0, seed=seed, stop_ids=()) for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.4}, {"temperature": 1.5, "top_k": 6}, {"temperature": 0.5, "top_k": 20, "top_p": 0.7}],
)
def test_samples_follow_transformers_distribution(settings, tiny_folder):
    torch, transformers, stats = require("torch"), require("transformers"), require("scipy.stats")
    model, draws = infer_prof.load(tiny_folder("llama_odd"), threads=1), 4000
    scores = torch.from_numpy(model.session().feed([3]))[None]
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    for key, value in settings.items():
        scores = warpers[key](value)(None, scores)
    expected = scores[0].double().softmax(-1).numpy() * draws
    counts = Counter(model.generate([3], 1, seed=seed, **settings)[0] for seed in range(draws))
    observed = np.array([counts[token] for token in range(model.vocab_size)])
    assert not observed[expected == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    binned = [[*each[common], *([each[rare].sum()] if rare.any() else [])] for each in (observed, expected)]
    assert stats.chisquare(*binned).pvalue > 1e-3


def test_sessions_are_independent_and_count_their_cache(model):
    first, second = model.session(), model.session()
    logits = first.feed(PROMPT)
    assert (logits.dtype, logits.shape) == (np.float32, (model.vocab_size,))
    first.feed(random_ids(244))
    assert np.array_equal(second.feed(np.array(PROMPT)), logits)
    assert (first.position, second.position) == (256, 12)
    layers, kv_heads, head_dim, f16_bytes = 3, 2, 64, 2
    assert first.kv_bytes == 256 * layers * 2 * kv_heads * head_dim * f16_bytes


def test_a_sliding_cache_stops_growing(tiny_folder):
    session = infer_prof.load(tiny_folder("mistral")).session()
    session.feed(random_ids(600))
    held_bytes = session.kv_bytes
    session.feed(random_ids(600))
    assert session.kv_bytes == held_bytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.session().feed([]), "prompt is empty"),
        (lambda m: m.generate([]), "prompt is empty"),
        (lambda m: m.session().feed("Hello"), "Model.encode"),
        (lambda m: m.session().feed(5), "ids must be a list of whole numbers, not int"),
        (lambda m: m.session().feed(np.array(5)), "ids must be a list of whole numbers, not int"),
        (lambda m: m.session().feed([512]), "from 0 to 511, not 512"),
        (lambda m: m.session().feed([-1]), "from 0 to 511, not -1"),
        (lambda m: m.session().feed([[1, 2]]), "Each of ids must be"),
        (lambda m: m.session().feed([1.5]), "Each of ids must be"),
        (lambda m: m.session().feed([1] * 2049), "context holds 2048"),
        (lambda m: m.generate([1] * 2000, 50), "2049 tokens"),
        (lambda m: m.generate([1], -1), "new_tokens"),
        (lambda m: m.generate([1], temperature=-1), "temperature"),
        (lambda m: m.generate([1], temperature=float("nan")), "temperature"),
        (lambda m: m.generate([1], top_p=0), "top_p"),
        (lambda m: m.generate([1], top_p=1.5), "top_p"),
        (lambda m: m.generate([1], top_p="all"), "top_p must be a number"),
        (lambda m: m.generate([1], top_k=-1), "top_k"),
        (lambda m: m.generate([1], seed=-1), "seed"),
        (lambda m: m.encode(b"bytes"), "must be a str"),
        (lambda m: m.encode("\udc80"), "not valid Unicode"),
        (lambda m: m.decode([10**6]), "Each of ids must be"),
        (lambda m: m.chat([]), "A chat is"),
        (lambda m: setattr(m, "threads", 0), "threads"),
    ],
)
def test_bad_arguments(model, call, message):
    with pytest.raises(InferProfError, match=message):
        call(model)


def test_a_refused_feed_leaves_the_session_usable(model):
    session = model.session()
    for ids in ([1, 2, 9999], []):
        with pytest.raises(InferProfError):
            session.feed(ids)
    assert np.array_equal(session.feed(PROMPT), model.session().feed(PROMPT))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threads": 0}, "threads"), ({"threads": 1.5}, "threads"), ({"weights": "q8"}, "Did you mean q8_0")],
)
def test_bad_load_options(tiny_llama, options, message):
    with pytest.raises(InferProfError, match=message):
        infer_prof.load(tiny_llama, **options)


def test_a_kernel_set_that_the_cpu_lacks_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setenv("INFER_PROF_ISA", "sse9")
    with pytest.raises(InferProfError, match=r"INFER_PROF_ISA.*sse9.*scalar"):
        infer_prof.load(tiny_llama)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_random_weights_need_only_a_config(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS[name] | {"dtype": "float16"}))
    models = [infer_prof.load(tmp_path, random_weights=True, seed=seed) for seed in (1, 1, 2)]
    first, again, other = (model.session().feed(PROMPT) for model in models)
    assert np.isfinite(first).all() and np.array_equal(first, again) and not np.allclose(first, other)
    assert models[0].random_weights and "random F16" in repr(models[0])
    assert len(models[0].generate(PROMPT, 4, stop_ids=())) == 4
    with pytest.raises(InferProfError, match=r"no tokenizer.*token ids"):
        models[0].encode("Hello")


def test_progress_counts_up_to_the_total(tiny_llama):
    calls = []
    infer_prof.load(tiny_llama, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] > 7e6


@pytest.mark.parametrize("call", ["feed", "generate", "load"])
def test_other_threads_run_during_a_call(call, model, tiny_llama):
    """With switching off, the other thread gets the GIL only if the call gives it up."""
    ids, session, (spec, checkpoint) = random_ids(1500), model.session(), model._source.open()
    calls = {
        "feed": lambda: session.feed(ids),
        "generate": lambda: model.generate(ids, 2, stop_ids=()),
        # Not `load` itself, whose reading of files would give up the GIL in any case.
        "load": lambda: [
            type(model._engine)(spec.to_json(), checkpoint, threads=1, weights="q4_k_m") for _ in range(5)
        ],
    }
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        calls[call]()
        ran_during_the_call = bool(ran)
    finally:
        sys.setswitchinterval(interval_s)
        other.join()
    assert ran_during_the_call


@pytest.mark.slow
def test_the_stub_matches_the_extension(tmp_path):
    require("mypy")
    # Alone in its package, or mypy would follow the package's imports through all of torch.
    package = tmp_path / "stubs" / "infer_prof"
    package.mkdir(parents=True)
    (package / "__init__.pyi").touch()
    shutil.copy(Path(infer_prof.__file__).with_name("_core.pyi"), package)
    (tmp_path / "allowed").write_text("infer_prof._core.__all__")
    done = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "infer_prof._core", "--allowlist=allowed", "--ignore-unused-allowlist"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(package.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_running_a_model_imports_no_torch(tiny_gemma4):
    program = (
        "import sys, infer_prof; model = infer_prof.load(sys.argv[1]); model.generate(model.chat('Hello'), 2);"
        "assert not {'torch', 'transformers', 'gguf', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_gemma4], check=True)
