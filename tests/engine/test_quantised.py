"""Quantised weights against llama.cpp and the float32 original."""

from functools import cache
from pathlib import Path

import infer_prof
import numpy as np
import pytest
from infer_prof import _core
from infer_prof.models import resolve
from support import llama_cpp_oracle, tiny
from support.compare import all_logits, mean_kl, random_ids, row_errors
from support.peers import require
from testbed import gguf_writer

IDS = random_ids(100)


@pytest.fixture(scope="module")
def quantised(tiny_gguf, tmp_path_factory):
    """A file from llama.cpp's quantiser, llama.cpp's logits on it, and the logits of its values in float32."""
    gguf = require("gguf")

    @cache
    def make(name, file_type):
        folder = tmp_path_factory.mktemp(file_type)
        path = llama_cpp_oracle.quantise(tiny_gguf(name), folder / "quantised.gguf", file_type)
        reader = gguf.GGUFReader(path)
        keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
        exact = llama_cpp_oracle.logits(gguf_writer.write(folder / "exact.gguf", keys, values), IDS)
        return path, llama_cpp_oracle.logits(path, IDS), exact

    return make


@pytest.mark.slow
@pytest.mark.parametrize("isa", _core.kernel_sets())
@pytest.mark.parametrize(
    ("name", "file_type", "types"),
    [
        ("llama", "q8_0", {"Q8_0"}),
        ("llama", "q4_0", {"Q4_0", "Q6_K"}),
        ("llama", "q4_1", {"Q4_1"}),
        ("llama", "q5_0", {"Q5_0"}),
        ("llama", "q5_1", {"Q5_1"}),
        ("llama", "q4_k_m", {"Q4_K", "Q6_K"}),
        ("llama", "q5_k_m", {"Q5_K", "Q6_K"}),
        ("llama", "q6_k", {"Q6_K"}),
        ("llama", "q3_k_m", {"Q3_K"}),
        ("llama", "q2_k", {"Q2_K"}),
        ("llama", "iq4_xs", {"IQ4_XS"}),
        ("llama", "iq3_xxs", {"IQ3_XXS", "IQ2_S"}),
        ("gemma4_moe", "mxfp4_moe", {"MXFP4"}),
        ("qwen2", "q4_k_m", {"Q4_K"}),
        ("qwen3", "q4_k_m", {"Q4_K"}),
        ("gemma3", "q4_k_m", {"Q4_K"}),
        ("gemma4", "q4_k_m", {"Q4_K", "Q5_0"}),
        ("gemma4_k_eq_v", "q8_0", {"Q8_0"}),
        ("gemma4_moe", "q4_k_m", {"Q4_K", "Q5_0"}),
    ],
)
def test_files_from_llama_cpp_s_quantiser(name, file_type, types, isa, quantised, monkeypatch):
    """Both engines round activations to 8 bits, each in its own way, so they are judged by the exact logits."""
    path, theirs, exact = quantised(name, file_type)
    monkeypatch.setenv("INFER_PROF_ISA", isa)
    model = infer_prof.load(path, threads=2)
    assert types <= set(model._engine.weight_types)
    assert model._engine.weight_bytes < 1.15 * path.stat().st_size
    for chunk in (None, 1, 5):
        ours = all_logits(model, IDS, chunk)
        assert np.median(row_errors(ours, exact)) < 1.3 * np.median(row_errors(theirs, exact)) < 0.1
        assert np.median(row_errors(ours, theirs)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma4", "gemma4_moe"])
@pytest.mark.parametrize("file_type", ["q8_0", "q4_0", "q4_k_m", "iq4_nl", "iq4_xs"])
def test_quantising_at_load_is_as_good_and_as_small_as_llama_cpp_s_file(name, file_type, quantised, tiny_folder):
    path, theirs, _ = quantised(name, file_type)
    model, original = infer_prof.load(tiny_folder(name), weights=file_type), tiny.logits(tiny.reference(name), IDS)
    assert np.median(row_errors(all_logits(model, IDS), original)) < 1.2 * np.median(row_errors(theirs, original))
    assert model._engine.weight_bytes < 1.05 * infer_prof.load(path)._engine.weight_bytes


@pytest.mark.parametrize("file_type", ["f16", "q8_0", "q4_k_m"])
def test_rows_that_fit_no_block_still_load(file_type, tiny_folder):
    model = infer_prof.load(tiny_folder("llama_odd"), weights=file_type)
    assert row_errors(all_logits(model, IDS), tiny.logits(tiny.reference("llama_odd"), IDS)).max() < 0.05


@pytest.mark.parametrize(
    ("file_type", "main_type"), [("q8_0", "Q8_0"), ("q4_0", "Q4_0"), ("q4_k_m", "Q4_K"), ("mxfp4", "MXFP4")]
)
def test_random_weights_can_be_quantised(file_type, main_type, tiny_gemma4):
    model = infer_prof.load(tiny_gemma4, random_weights=True, weights=file_type)
    types = model._engine.weight_types
    assert max(types, key=types.get) == main_type and np.isfinite(model.session().feed(IDS)).all()


@pytest.fixture(scope="module")
def smollm2_original(smollm2):
    ids = resolve(smollm2).tokenizer.encode(
        (Path(infer_prof.__file__).parent / "commands/check/prompt.txt").read_text("utf-8")
    )[:384]
    return ids, tiny.logits(require("transformers").AutoModelForCausalLM.from_pretrained(smollm2, dtype="float32"), ids)


@pytest.mark.slow
@pytest.mark.parametrize("file_type", ["f16", "q8_0", "q4_k_m", "q3_k_s"])
def test_smollm2_loses_no_more_than_in_llama_cpp(file_type, smollm2_gguf, smollm2_original):
    (ids, original), path = smollm2_original, smollm2_gguf(file_type)
    ours = mean_kl(all_logits(infer_prof.load(path), ids), original)
    assert ours <= 1.1 * mean_kl(llama_cpp_oracle.logits(path, ids), original)
