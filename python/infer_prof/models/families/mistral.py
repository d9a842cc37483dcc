"""Mistral: Llama with an optional window, on every layer or, as in Ministral, on some. Its GGUFs say `llama`."""

from dataclasses import replace

from infer_prof.models.families import llama
from infer_prof.models.families.common import layer_types, llama_like
from infer_prof.models.settings import Settings
from infer_prof.models.spec import Spec

_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def _spec(config: Settings) -> Spec:
    config.require("attention_bias", False)
    return llama_like(config, layer_types(config, lambda _: config.has("sliding_window")))


FAMILY = replace(
    llama.FAMILY,
    name="Mistral",
    architectures=("mistral", "ministral"),
    defaults=llama.FAMILY.defaults | _DEFAULTS,
    spec=_spec,
)
