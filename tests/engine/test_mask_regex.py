"""Regexes: tokens' bytes against the tokenizer's own decoding, and the edges against all short texts."""

import copy
import itertools
import re

import infer_prof
import numpy as np
import pytest
from infer_prof import Automaton, InferProfError
from infer_prof.engine.masking import tokens
from infer_prof.engine.masking.automaton import matches
from support import tiny_tokenizers
from support.masks import allowed, byte_tokenizer, spells, walks
from support.peers import require
from tokenizers import AddedToken, Tokenizer, decoders, models

SIZE = 512
_SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "byte-level": None,
    "byte fallback": decoders.Sequence(_SENTENCEPIECE),
    "stripping": decoders.Sequence([*_SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
    "metaspace": decoders.Metaspace(),
    "metaspace without a prefix": decoders.Metaspace(prepend_scheme="never"),
}


def tokenizer_of(kind):
    tokenizer = copy.deepcopy((tiny_tokenizers.gemma_style if DECODERS[kind] else tiny_tokenizers.llama_style)(SIZE))
    tokenizer.decoder = DECODERS[kind] or tokenizer.decoder
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "two words", "é日", "né")])
    return tokenizer


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("regex", ["[a-z]{3}( [a-z]+)*", "  ?[a-z]+|[0-9]", "[^\ufffd]{1,12}", "^(the|an?) .*s$"])
def test_every_walk_decodes_to_a_match(kind, regex):
    tokenizer, rng = tokenizer_of(kind), np.random.default_rng(0)
    fsm = Automaton.from_regex(regex, tokenizer, vocab_size=SIZE + 64)
    budgets = fsm.min_budget + np.arange(100) % 12
    special = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    for ids, budget in zip(walks(fsm, budgets, rng), budgets, strict=True):
        assert re.fullmatch(regex, tokenizer.decode(ids, skip_special_tokens=False)), ids
        assert len(ids) <= budget and max(ids) < tokenizer.get_vocab_size() and not special & set(ids)


@pytest.mark.parametrize("kind", DECODERS)
def test_each_piece_is_what_the_tokenizer_decodes(kind):
    tokenizer = tokenizer_of(kind)
    pieces = tokens.pieces(tokens.origin_of(tokenizer), tokenizer.get_vocab_size(), ())
    first = tokenizer.token_to_id("a")
    assert sum(map(bool, pieces)) > SIZE - 30
    for index, piece in enumerate(pieces):
        if piece:
            assert "a" + piece.decode(errors="replace") == tokenizer.decode([first, index])


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback", "stripping"])
def test_the_tokenizers_own_spelling_is_allowed(kind):
    tokenizer, text = tokenizer_of(kind), "The cafés of 東京 <think> two words 🙂"
    fsm = Automaton.from_regex(re.escape(text), tokenizer)
    for spelt in [text, *[f" {text}"] * (kind == "stripping")]:
        assert spells(fsm, tokenizer.encode(spelt, add_special_tokens=False).ids)


@pytest.mark.parametrize("regex", ["a|ab|ab*c", "(ab|c){2,3}", "[^a]*bc?"])
def test_every_spelling_of_every_match_is_taken(regex):
    texts = ["a", "b", "ab", "abb", "c", "bc"]
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, []))
    tokenizer.decoder = decoders.Fuse()
    fsm = Automaton.from_regex(regex, tokenizer)
    for ids in (each for length in range(4) for each in itertools.product(range(len(texts)), repeat=length)):
        assert spells(fsm, ids) == bool(re.fullmatch(regex, "".join(texts[index] for index in ids)))


def test_a_tokenizer_that_has_grown_is_read_again():
    tokenizer = tokenizer_of("byte-level")
    assert Automaton.from_regex("xyzzy", tokenizer).min_budget > 1
    tokenizer.add_tokens([AddedToken("xyzzy", normalized=False)])
    assert Automaton.from_regex("xyzzy", tokenizer).min_budget == 1


def test_a_match_may_go_on_to_a_longer_one():
    assert matches("a|ab|b+?", ["a", "ab", "bbb", "", "abb", "é"]) == [True, True, True, False, False, False]


def test_a_model_its_name_and_its_tokenizers_give_one_automaton(tiny_llama):
    model = infer_prof.load(tiny_llama, threads=1)
    fast = require("transformers").AutoTokenizer.from_pretrained(tiny_llama)
    of_model, of_name, of_fast, of_plain = (
        Automaton.from_regex("[a-z ]*", each) for each in (model, tiny_llama, fast, fast.backend_tokenizer)
    )
    assert of_model.stop_ids == of_name.stop_ids == tuple(sorted(model._source.stop_ids))
    assert (of_fast.stop_ids, of_plain.stop_ids) == ((fast.eos_token_id,), ())
    words = {index for index in range(model.vocab_size) if re.fullmatch("[a-z ]+", model.decode([index]))}
    for fsm in (of_model, of_name, of_fast, of_plain):
        assert allowed(fsm, 0, 1) == words | set(fsm.stop_ids)


def test_a_stop_id_is_never_text():
    fsm = Automaton.from_regex("[a-c]{2}", byte_tokenizer(), stop_ids=[ord("b")])
    assert allowed(fsm, 0, 2) == {ord("a"), ord("c")}


def word_pieces():
    tokenizer = Tokenizer(models.WordPiece({"a": 0, "##b": 1}))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


@pytest.mark.parametrize(
    ("regex", "options", "message"),
    [
        ("(a", {}, "unclosed group"),
        ("a(?=b)", {}, "look-"),
        (re.compile("a"), {}, "must be a str"),
        ("\ud800", {}, "not valid Unicode"),
        ("(a{1000}){1000000}", {}, "too large"),
        ("z", {"vocab_size": 100}, "No sequence"),
        ("a", {"tokenizer": 7}, "Can't read a vocabulary from a int"),
        ("a", {"tokenizer": word_pieces()}, r"decoder \(WordPiece\)"),
        ("a", {"tokenizer": Tokenizer(models.BPE({"a": 0}, []))}, r"decoder \(none\)"),
    ],
)
def test_what_cannot_be_built_is_refused(regex, options, message):
    with pytest.raises(InferProfError, match=message):
        Automaton.from_regex(regex, **{"tokenizer": byte_tokenizer()} | options)
