"""Builds the tokenizer of a transformers folder, from `tokenizer.json` or from SentencePiece's `tokenizer.model`."""

import base64
import importlib
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from infer_prof.errors import ModelError
from infer_prof.models.damage import require_genuine
from infer_prof.models.settings import Settings, read_json, read_text
from infer_prof.models.text import bpe
from infer_prof.models.text.tokenizer import NO_TEXT, Backend, NoTokenizerError, Tokenizer, blaming, from_document

FILES = ("tokenizer.json", "tokenizer.model")
_MAX_SENTENCEPIECE_BYTES = 32 << 20


def build(path: Path, config: Settings, bos_id: int | None) -> Tokenizer:
    """`config` is `tokenizer_config.json`. Without a `bos_id`, the files decide whether there is one."""
    named = {
        key: text
        for key, value in config.values.items()
        if key.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }
    with blaming(f"{path} is no tokenizer"):
        backend, own_bos_id = _from_json(path) if path.suffix == ".json" else _from_sentencepiece(path, config)
    return Tokenizer(backend, own_bos_id if bos_id is None else bos_id, named)


def _from_json(path: Path) -> tuple[Backend, int | None]:
    """With the id that its post-processor puts before a text."""
    try:
        definition = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception:  # The library raises nothing narrower.
        definition = None
    if definition is None or definition.truncation or definition.padding:
        # This way is slower, but it names what is wrong with the file, and leaves out those two settings.
        definition = from_document(read_json(path))
    backend = Backend(definition)
    plain, full = (backend.compiled.encode("a", add_special_tokens=adds).ids for adds in (False, True))
    return backend, full[0] if full[: len(plain)] != plain else None


def _rewrites(rules: Any) -> list[dict[str, object]]:
    """What SentencePiece does to a text first."""
    steps: list[dict[str, object]] = []
    if table := rules.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if rules.remove_extra_whitespaces:
        changes = ((" {2,}", " "), (r"\A | \z", ""))
        steps += [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in changes]
    return steps


def _from_sentencepiece(path: Path, config: Settings) -> tuple[Backend, int | None]:
    require_genuine(path)
    try:
        schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    except ImportError:
        raise ModelError(f"Reading {path} needs SentencePiece: pip install 'infer-prof[sentencepiece]'") from None
    with path.open("rb") as file:
        model = schema.ModelProto.FromString(file.read(_MAX_SENTENCEPIECE_BYTES))
    trainer, rules, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
        raise NoTokenizerError(
            f"{path} is neither BPE nor unigram, or ends its words with a space. {NO_TEXT}, or add a tokenizer.json."
        )
    if not rules.escape_whitespaces:
        raise NoTokenizerError(f"{path} does not write spaces as ▁. {NO_TEXT}, or add a tokenizer.json.")
    tokens, scores = [piece.piece for piece in model.pieces], [piece.score for piece in model.pieces]
    if not 0 <= trainer.unk_id < len(tokens):
        raise ValueError("it has no token for unknown text")
    prefix = config.flag("add_prefix_space", rules.add_dummy_prefix)
    if trainer.model_type == trainer.BPE:
        vocab = {token: index for index, token in enumerate(tokens)}
        merges = bpe.scored_merges(tokens, scores, str(path))
        definition = bpe.character_level(vocab, merges, prefix, tokens[trainer.unk_id], _rewrites(rules))
    else:
        pieces = {"vocab": list(zip(tokens, scores, strict=True)), "byte_fallback": trainer.byte_fallback}
        definition = bpe.with_marked_spaces(
            {"type": "Unigram", "unk_id": trainer.unk_id, **pieces}, prefix, _rewrites(rules)
        )
    # A token that is matched in normalised text would get the space prefix itself.
    definition.add_tokens(
        [
            AddedToken(piece.piece, special=not is_text, normalized=is_text and not prefix)
            for piece in model.pieces
            if (is_text := piece.type == kinds.USER_DEFINED) or piece.type in (kinds.CONTROL, kinds.UNKNOWN)
        ]
    )
    added, ids = config.section("added_tokens_decoder"), {}
    for key in sorted(added.values, key=int):
        text, special = added.section(key).text("content"), added.section(key).flag("special")
        if int(key) >= len(tokens) or special:
            definition.add_tokens([AddedToken(text, special=special, normalized=False)])
            ids[int(key)] = text
    backend = Backend(definition)
    for index, text in ids.items():
        if backend.compiled.token_to_id(text) != index:
            raise added.damaged(f"the added token {text!r} can't have the id {index}")
    return backend, trainer.bos_id if config.flag("add_bos_token", True) and trainer.bos_id >= 0 else None
