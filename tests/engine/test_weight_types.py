"""Every weight type, as random blocks, against gguf-py and llama.cpp."""

import re
import runpy
from functools import cache

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, UnsupportedModelError, _core, defaults
from support import llama_cpp_oracle
from support.compare import all_logits, random_ids, row_errors
from support.peers import require
from testbed import gguf_writer
from testbed.random_blocks import random_blocks

IDS = random_ids(60)
FLOATS = ["F32", "F16", "BF16"]
QUANTISED = [name for name in _core.weight_types() if name not in FLOATS]


def one_tensor(path, raw, name):
    return _core.Checkpoint([gguf_writer.write(path, {"general.architecture": "x"}, {"t": (raw, name)})])


@pytest.mark.parametrize("name", _core.weight_types())
def test_every_type_has_gguf_py_s_values(name, tmp_path):
    """There are rows enough to reach every point of the largest grid."""
    gguf, rng, shape = require("gguf"), np.random.default_rng(0), [512, 512]
    kind = gguf.GGMLQuantizationType[name]
    if name in FLOATS:
        raw = gguf.quantize(rng.normal(size=shape).astype(np.float32), kind).view(np.uint8)
    else:
        raw = random_blocks(name, *shape, rng)
    checkpoint, wanted = one_tensor(tmp_path / "t.gguf", raw, name), gguf.dequantize(raw, kind)
    assert checkpoint.tensors() == {"t": (name, shape)}
    np.testing.assert_allclose(checkpoint.read("t"), wanted.ravel(), rtol=1e-6, atol=1e-7 * np.abs(wanted).max())
    assert np.array_equal(checkpoint.read("t", 2, 2), checkpoint.read("t")[1024:2048])


@pytest.mark.parametrize(("name", "block_bytes"), [("MXFP4", 17), ("NVFP4", 36)])
def test_every_scale_of_one_byte_has_gguf_py_s_value(name, block_bytes, tmp_path):
    gguf, raw = require("gguf"), np.full((256, block_bytes), 0x91, np.uint8)
    raw[:, 0] = range(256)
    wanted = gguf.dequantize(raw, gguf.GGMLQuantizationType[name])
    assert np.array_equal(one_tensor(tmp_path / "t.gguf", raw, name).read("t"), wanted.ravel())


def test_the_grids_are_those_of_the_gguf_package(request):
    require("gguf")
    script = runpy.run_path(request.config.rootpath / "scripts/write_grids.py")
    assert script["TARGET"].read_text(encoding="utf-8") == script["source"]()


def test_help_lists_the_engine_s_file_types():
    assert tuple(_core.file_types()) == defaults.WEIGHT_TYPES
    assert all(0 <= each["tolerance"] <= 0.5 for each in _core.file_types().values())


@pytest.fixture(scope="module")
def contents(tiny_llama):
    """The keys and tensors of a model whose matrices all have one type. Its head is its embedding table."""
    keys, tensors = gguf_writer.contents(tiny_llama)
    tensors.pop("output.weight", None)

    def of_type(name):
        rng = np.random.default_rng(0)
        matrices = {key: values for key, values in tensors.items() if values.ndim == 2}
        blocks = {key: (random_blocks(name, *each.shape, rng, each.std()), name) for key, each in matrices.items()}
        return keys, tensors | blocks

    return of_type


@pytest.fixture(scope="module")
def file_of(contents, tmp_path_factory):
    return cache(lambda name: gguf_writer.write(tmp_path_factory.mktemp(name) / "model.gguf", *contents(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_a_model_of_one_type_is_as_exact_as_in_llama_cpp_and_stays_small(
    name, contents, file_of, tmp_path, monkeypatch
):
    gguf, (keys, tensors), path = require("gguf"), contents(name), file_of(name)
    blocks = {key: each[0] for key, each in tensors.items() if isinstance(each, tuple)}
    values = {key: gguf.dequantize(raw, gguf.GGMLQuantizationType[name]) for key, raw in blocks.items()}
    exact = llama_cpp_oracle.logits(gguf_writer.write(tmp_path / "exact.gguf", keys, tensors | values), IDS)
    theirs = np.mean(row_errors(llama_cpp_oracle.logits(path, IDS), exact))
    for isa in _core.kernel_sets():
        monkeypatch.setenv("INFER_PROF_ISA", isa)
        model = infer_prof.load(path, threads=2)
        assert list(model._engine.weight_types) == [name]
        assert model._engine.weight_bytes < 1.15 * sum(raw.nbytes for raw in blocks.values())
        for chunk in (None, 1):
            assert np.mean(row_errors(all_logits(model, IDS, chunk), exact)) < 1.1 * theirs < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_nvfp4_s_second_scales_count_as_in_llama_cpp(family, tiny_folder, tmp_path):
    (keys, tensors), rng = gguf_writer.contents(tiny_folder(family)), np.random.default_rng(0)
    for name, values in list(tensors.items()):
        if re.search(r"(attn_(q|v|output)|ffn_(gate|up|down)(_exps)?)\.weight", name) and values.shape[-1] % 64 == 0:
            *outer, rows, cols = values.shape
            blocks = random_blocks("NVFP4", values.size // cols, cols, rng, 20 * values.std())
            scales = rng.uniform(0.03, 0.07, outer or 1).astype(np.float32)
            tensors[name] = blocks.reshape(*outer, rows, -1), "NVFP4"
            tensors |= {name.replace("weight", "scale"): scales, name.replace("weight", "input_scale"): scales}
    path = gguf_writer.write(tmp_path / "scaled.gguf", keys, tensors)
    assert np.median(row_errors(all_logits(infer_prof.load(path), IDS), llama_cpp_oracle.logits(path, IDS))) < 0.05
    assert infer_prof.check(path, prompt_tokens=20).data["status"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_random_weights_take_a_gguf_s_types(name, file_of):
    real, random = (infer_prof.load(file_of(name), random_weights=is_random) for is_random in (False, True))
    assert random.random_weights and random._engine.weight_types == real._engine.weight_types
    logits = random.session().feed(IDS)
    assert 0.3 < logits.std() < 3 and not np.allclose(logits, real.session().feed(IDS))


@pytest.mark.slow
def test_random_weights_follow_a_mix_and_refuse_what_the_engine_can_t_run(contents, tmp_path):
    keys, tensors = contents("IQ2_XS")
    tensors["blk.1.attn_v.weight"] = contents("Q5_K")[1]["blk.1.attn_v.weight"]
    path = gguf_writer.write(tmp_path / "mix.gguf", keys, tensors)
    run = infer_prof.bench(path, "native", random_weights=True, prompt_tokens=4, new_tokens=2, repeat=1).runs[0]
    assert run["settings"]["weight_types"] == infer_prof.load(path)._engine.weight_types
    assert list(infer_prof.load(path, random_weights=True, weights="q8_0")._engine.weight_types) == ["Q8_0"]
    tensors["blk.1.ffn_up.weight"] = np.ones((512, 292), np.uint8), "Q8_K"
    with pytest.raises(UnsupportedModelError, match="Q8_K"):
        infer_prof.load(gguf_writer.write(tmp_path / "other.gguf", keys, tensors), random_weights=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in QUANTISED if name != "NVFP4"])
def test_a_damaged_block_is_named_by_its_layer(name, contents, tmp_path):
    """NVFP4 has no bits that ggml reads as anything but a number."""
    keys, tensors = contents(name)
    tensors["blk.1.ffn_down.weight"][0][3] = 0xFF
    model = infer_prof.load(gguf_writer.write(tmp_path / "damaged.gguf", keys, tensors))
    with pytest.raises(InferProfError, match="layer 1"):
        model.session().feed(IDS)
