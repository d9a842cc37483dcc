"""Builds the tokenizer that a GGUF's `tokenizer.ggml.*` keys describe. It gives the ids that llama.cpp gives."""

import tokenizers
from tokenizers import AddedToken

from infer_prof.models.settings import Settings
from infer_prof.models.text import bpe
from infer_prof.models.text.gguf_splits import SPLITS, Split
from infer_prof.models.text.tokenizer import NO_TEXT, Backend, NoTokenizerError, Tokenizer, from_document

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4

# Tokens that end a reply. Files disagree on which of them they declare, so they are also found by their text.
_STOP_TOKENS = {
    *("<eos>", "<turn|>", "<|tool_response>", "<end_of_turn>"),
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
}


def _kind(keys: Settings) -> str:
    # Ollama's Gemma 4 files say "llama" for the model and tell the truth in `pre`.
    return "gemma4" if keys.text("pre", "") == "gemma4" else keys.text("model", "none")


def _split_name(keys: Settings) -> str:
    return keys.text("pre", "") or "default"


def bos_id(keys: Settings, always: bool) -> int | None:
    split = SPLITS.get(_split_name(keys))
    by_default = _kind(keys) in ("llama", "gemma4") or (split is not None and split.bos)
    declared = keys.ids("bos_token_id") or ([1] if _kind(keys) == "llama" else [])
    return declared[0] if declared and (always or keys.flag("add_bos_token", by_default)) else None


def stop_ids(keys: Settings) -> frozenset[int]:
    declared = [
        token for key in ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id") for token in keys.ids(key)
    ]
    tokens = keys.array("tokens", str) if keys.has("tokens") else []
    texts = _STOP_TOKENS.union(keys.values.get("stop_tokens", ()))
    return frozenset(declared) | {index for index, token in enumerate(tokens) if token in texts}


def _listed_merges(keys: Settings, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.array("merges", str):
        # The search starts at 1 because the left piece may itself be a space.
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or left not in vocab or right not in vocab or left + right not in vocab:
            raise keys.damaged(f"the tokenizer's merge {merge!r} does not fit its vocabulary")
        merges.append((left, right))
    return merges


def _byte_level(vocab: dict[str, int], merges: list[tuple[str, str]], split: Split) -> tokenizers.Tokenizer:
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return from_document(
        {
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": split.whole_words},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, byte_level]},
            "decoder": byte_level,
        }
    )


def build(keys: Settings, bos: int | None, vocab_size: int) -> Tokenizer:
    kind, split_name = _kind(keys), _split_name(keys)
    if kind not in ("gpt2", "llama", "gemma4") or (kind == "gpt2" and split_name not in SPLITS):
        # A wrong split would still decode cleanly, so a guess could never be caught.
        raise NoTokenizerError(
            f"The tokenizer in {keys.origin} (model {kind!r}, pre-tokenizer {split_name!r}) is not one that infer-prof "
            f"implements. {NO_TEXT}."
        )
    tokens = keys.array("tokens", str)
    if kind == "llama":  # A token that has neither a score nor a row can be neither made nor fed.
        tokens = tokens[: max(len(keys.array("scores", float)), vocab_size)]
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind == "gpt2":
        definition = _byte_level(vocab, _listed_merges(keys, vocab), SPLITS[split_name])
    elif kind == "gemma4":
        definition = bpe.character_level(vocab, _listed_merges(keys, vocab), space_prefix=False)
    else:
        merges = bpe.scored_merges(tokens, keys.array("scores", float, len(tokens)), keys.origin)
        definition = bpe.character_level(vocab, merges, keys.flag("add_space_prefix", True))

    types = keys.array("token_type", int, len(tokens)) if keys.has("token_type") else [1] * len(tokens)
    stops = stop_ids(keys)
    definition.add_tokens(
        [
            AddedToken(token, special=token_type != _USER_DEFINED or index in stops, normalized=False)
            for index, (token, token_type) in enumerate(zip(tokens, types, strict=True))
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED) or index in stops
        ]
    )
    named = {name: keys.ids(f"{name}_id") for name in ("bos_token", "eos_token")}
    texts = {name: tokens[ids[0]] for name, ids in named.items() if ids and ids[0] < len(tokens)}
    return Tokenizer(Backend(definition), bos, texts)
