"""Folders that have only SentencePiece's `tokenizer.model`. The oracle is SentencePiece itself."""

import io
import json
import random
import sys

import pytest
from infer_prof import ModelError
from infer_prof.models import resolve
from infer_prof.models.text import bpe
from support import tiny
from support.peers import require
from support.tiny_tokenizers import CORPUS

# As Llama 2's was trained.
PLAIN = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
}
NORMALISING = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}


def train(folder, config=None, **options):
    sentencepiece, model = require("sentencepiece"), io.BytesIO()
    options = PLAIN | {"vocab_size": 500, "num_threads": 1, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS[:900]), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"]))
    (folder / "tokenizer_config.json").write_text(json.dumps(config or {}))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": False},
        {"add_dummy_prefix": False, "user_defined_symbols": ["\n", "\n\n", "▁▁", "<b>"]},
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": False, **NORMALISING},
        {"byte_fallback": False, **NORMALISING},
    ],
)
def test_ids_are_sentencepiece_s(options, tmp_path):
    oracle, rng = train(tmp_path, **options), random.Random(0)
    tokenizer = resolve(tmp_path).tokenizer
    parts = [
        *" ".join(CORPUS[:200]).split(),
        *[" ", "  ", "     ", "\n", "\n\n", "\t", "é", "日本", "😀", "<b>", "12", "\ufb01", "\uff21"] * 40,
    ]
    for _ in range(300):
        text = "".join(rng.choices(parts, k=8))
        ids = tokenizer.encode(text)
        # In a run of one character, the same pieces score alike in any order, and rounding breaks the tie.
        order = sorted if options.get("model_type") == "unigram" and "   " in text else list
        assert order(ids) == order(oracle.encode(text, add_bos=True)), text
        assert not options.get("byte_fallback", True) or tokenizer.decode(ids[1:]) == text


def test_the_tokenizer_s_config_adds_tokens_and_may_drop_bos(tmp_path):
    added = {"500": {"content": "<|im_end|>", "special": True}}
    oracle = train(tmp_path, {"added_tokens_decoder": added, "add_bos_token": False})
    tokenizer = resolve(tmp_path).tokenizer
    assert tokenizer.encode("The class<|im_end|></s>") == [*oracle.encode("The class"), 500, oracle.eos_id()]
    assert tokenizer.backend.special_ids == {0, 1, 2, 500}


@pytest.mark.parametrize("options", [{"model_type": "word"}, {"treat_whitespace_as_suffix": True}])
def test_what_would_give_other_ids_is_refused(options, tmp_path):
    train(tmp_path, **options)
    with pytest.raises(ModelError, match="neither BPE nor unigram"):
        _ = resolve(tmp_path).tokenizer


def test_a_damaged_file_and_a_missing_library(tmp_path, monkeypatch):
    train(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes((tmp_path / "tokenizer.model").read_bytes()[:1001])
    with pytest.raises(ModelError, match=r"tokenizer\.model is no tokenizer"):
        _ = resolve(tmp_path).tokenizer
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(ModelError, match=r"pip install 'infer-prof\[sentencepiece\]'"):
        _ = resolve(tmp_path).tokenizer


def test_a_huge_token_is_refused_before_its_cuts_are_searched():
    with pytest.raises(ModelError, match="far larger than any real one"):
        bpe.scored_merges(["a" * 10**6], [0.0], "m.gguf")


def test_a_model_that_leaves_spaces_unmarked_is_refused(tmp_path):
    train(tmp_path)
    path = tmp_path / "tokenizer.model"
    model = require("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(path.read_bytes())
    model.normalizer_spec.escape_whitespaces = False
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="does not write spaces as"):
        _ = resolve(tmp_path).tokenizer
