"""From a model's name or path to its files, spec, tokenizer and chat template."""

from infer_prof.models.builtin import E2B
from infer_prof.models.gguf import GgufSource
from infer_prof.models.pretrained import TransformersSource
from infer_prof.models.resolve import resolve
from infer_prof.models.source import Source, describe
from infer_prof.models.spec import Spec
from infer_prof.models.text.tokenizer import Tokenizer

__all__ = ["E2B", "GgufSource", "Source", "Spec", "Tokenizer", "TransformersSource", "describe", "resolve"]
