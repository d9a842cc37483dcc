"""A GGUF's tokenizer against llama.cpp's."""

import json
from functools import cache

import infer_prof
import pytest
from infer_prof import ModelError
from infer_prof.models import resolve
from infer_prof.models.text.gguf_splits import SPLITS
from support import llama_cpp_oracle, tiny_tokenizers
from support.tiny_tokenizers import AWKWARD, TEXTS
from testbed import gguf_writer

VOCAB_SIZE = 2000
# Trained on whole lines, so its merges cross every boundary and only the right split gives the right ids.
BYTE_LEVEL = cache(lambda: tiny_tokenizers.llama_style(VOCAB_SIZE, r"[\s\S]{1,24}"))
CHARACTER_LEVEL = lambda: tiny_tokenizers.gemma_style(VOCAB_SIZE)  # noqa: E731


@pytest.fixture(scope="module")
def vocabulary_file(tiny_llama, tmp_path_factory):
    base, tensors = gguf_writer.contents(tiny_llama)
    base = {key: value for key, value in base.items() if not key.startswith("tokenizer.")}
    tensors = {"token_embd.weight": tensors["token_embd.weight"]}

    def write(tokenizer, kind, pre=None, **more):
        keys = gguf_writer.tokenizer_keys(json.loads(tokenizer.to_str()), kind, pre)
        more = {"bos_token_id": 0 if kind == "gpt2" else 2, "eos_token_id": 1} | more
        keys |= {f"tokenizer.ggml.{key}": value for key, value in more.items()}
        return gguf_writer.write(tmp_path_factory.mktemp("vocabulary") / "model.gguf", base | keys, tensors)

    return write


def assert_same_ids(path, oracle_path=None):
    tokenizer = resolve(path).tokenizer
    for text, wanted in zip(TEXTS, llama_cpp_oracle.token_ids(oracle_path or path, TEXTS), strict=True):
        assert tokenizer.encode(text) == wanted, repr(text)
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("pre", [*SPLITS, None])
def test_byte_level_splits(pre, vocabulary_file):
    tokenizer = assert_same_ids(vocabulary_file(BYTE_LEVEL(), "gpt2", pre))
    assert [tokenizer.decode(tokenizer.encode(text, bos=False)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("more", [{}, {"add_space_prefix": False}, {"add_bos_token": False}])
def test_sentencepiece(more, vocabulary_file):
    tokenizer = assert_same_ids(vocabulary_file(CHARACTER_LEVEL(), "llama", **more))
    assert tokenizer.decode(tokenizer.encode("The  café 😀\n", bos=False)) == "The  café 😀\n"


def test_gemma4_and_the_way_that_ollama_writes_it(vocabulary_file):
    path = vocabulary_file(CHARACTER_LEVEL(), "gemma4", add_bos_token=True)
    assert_same_ids(path)
    scores = [float(index) for index in range(VOCAB_SIZE)]
    mislabelled = vocabulary_file(CHARACTER_LEVEL(), "gemma4", "gemma4", scores=scores, model="llama")
    assert_same_ids(mislabelled, path)


def test_smollm2(smollm2, smollm2_gguf):
    tokenizer, original = assert_same_ids(smollm2_gguf("f16")), resolve(smollm2).tokenizer
    assert [tokenizer.encode(text) for text in AWKWARD] == [original.encode(text) for text in AWKWARD]


def test_an_unknown_split_refuses_text_but_runs_ids(tiny_llama, tmp_path):
    model = infer_prof.load(gguf_writer.convert(tiny_llama, tmp_path / "model.gguf", pre="superbpe"))
    assert len(model.generate([5, 6], 2, stop_ids=())) == 2
    with pytest.raises(ModelError, match=r"'superbpe'.*token ids"):
        model.encode("Hello")


def test_gemma4_gets_bos_and_every_stop_whatever_the_file_says(tiny_gemma4, tmp_path):
    keys, tensors = gguf_writer.contents(tiny_gemma4)
    keys |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.eos_token_ids": [9]}
    keys["tokenizer.ggml.token_type"][1] = 1
    source = resolve(gguf_writer.write(tmp_path / "model.gguf", keys, tensors))
    assert source.tokenizer.encode("<eos><turn|>") == [2, 1, 5]
    assert source.stop_ids == {1, 5, 9}
