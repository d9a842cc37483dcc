"""BPE over characters, as SentencePiece does it, for the tokenizers that come without a `tokenizer.json`."""

import itertools
from collections.abc import Sequence

import tokenizers

from infer_prof.errors import ModelError
from infer_prof.models.text.tokenizer import from_document

_SPACE = "▁"
# The search for merges is quadratic in a token's length. Gemma has under 2 million characters and 600,000 merges.
_MAX_TOKEN_CHARACTERS = 1024
_MAX_CHARACTERS = 1 << 23
_MAX_MERGES = 1 << 21


def scored_merges(tokens: Sequence[str], scores: Sequence[float], origin: str) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored token, which is BPE with every cut as a merge.

    Among equal scores it joins the leftmost pair, which in a run of spaces is the one with the longest left piece.
    """
    too_large = ModelError(f"The tokenizer in {origin} is far larger than any real one. Download the model again.")
    if max(map(len, tokens), default=0) > _MAX_TOKEN_CHARACTERS or sum(map(len, tokens)) > _MAX_CHARACTERS:
        raise too_large
    known = set(tokens)
    cuts = (
        (-score, -cut, token)
        for token, score in zip(tokens, scores, strict=True)
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    )
    found = list(itertools.islice(cuts, _MAX_MERGES + 1))
    if len(found) > _MAX_MERGES:
        raise too_large
    return [(token[:-cut], token[-cut:]) for _, cut, token in sorted(found)]


def character_level(
    vocab: dict[str, int],
    merges: list[tuple[str, str]],
    space_prefix: bool,
    unknown: str | None = None,
    rewrites: Sequence[dict[str, object]] = (),
) -> tokenizers.Tokenizer:
    model = {"vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": unknown, "fuse_unk": True}
    return with_marked_spaces({"type": "BPE", **model}, space_prefix, rewrites)


def with_marked_spaces(
    model: dict[str, object], space_prefix: bool, rewrites: Sequence[dict[str, object]]
) -> tokenizers.Tokenizer:
    """`rewrites` are normalisers that come first."""
    prefix = [{"type": "Prepend", "prepend": _SPACE}] if space_prefix else []
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if space_prefix else []
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    return from_document(
        {
            "model": model,
            "normalizer": {"type": "Sequence", "normalizers": [*rewrites, *prefix, _replace(" ", _SPACE)]},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
    )


def _replace(old: str, new: str) -> dict[str, object]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
