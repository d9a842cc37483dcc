"""Mistral: Llama with an optional window on every layer. Its GGUFs call themselves `llama`."""

from dataclasses import replace

from infer_prof.models.families import llama
from infer_prof.models.families.common import FULL, SLIDING, layer_count, llama_like
from infer_prof.models.settings import Settings
from infer_prof.models.spec import Spec


def _spec(config: Settings) -> Spec:
    kinds = [SLIDING if config.has("sliding_window") else FULL] * layer_count(config)
    config.require("layer_types", kinds)
    config.require("attention_bias", False)
    return llama_like(config, kinds)


FAMILY = replace(
    llama.FAMILY,
    name="Mistral",
    architectures=("mistral",),
    defaults={
        "vocab_size": 32_000,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    spec=_spec,
)
