"""A folder's config.json, through each family's mapping to the engine's plan for loading it."""

import json
from contextlib import suppress

from infer_prof import InferProfError, _core
from infer_prof.models import describe, families, resolve
from infer_prof.models.builtin import CONFIGS
from support import tiny

from fuzz.draw import words_in

_OTHER_WORDS = """text_config quantization_config quant_method rope_parameters per_layer_config partial_rotary_factor
    type default proportional rope_local_base_freq sliding_window_pattern hidden_act hidden_activation silu n_positions
    torch_dtype use_bidirectional_attention attn_logit_softcapping 0 1 2"""


def prepare(folder):
    seeds = [*tiny.CONFIGS.values(), *CONFIGS.values()]
    seeds += [
        {"model_type": "gemma4", "text_config": tiny.CONFIGS["gemma4"] | {"per_layer_config": {"2": {}, "5": {}}}}
    ]
    seeds += [
        tiny.CONFIGS["gemma4"] | {"rope_parameters": families.require_family("gemma4").defaults["rope_parameters"]}
    ]
    words = words_in(seeds) + _OTHER_WORDS.split()

    def target(draw):
        text = json.dumps(draw.edited(draw.pick(seeds), words, most=6))
        (folder / "config.json").unlink(missing_ok=True)
        (folder / "config.json").write_bytes(draw.garbled(text.encode()))
        source = resolve(folder)
        for step in (
            lambda: describe(source, True),
            lambda: (source.bos_id, source.stop_ids, source.chat_template),
            lambda: _core.Engine.planned_bytes(source.spec.to_json(), None, random_type=source.float_type),
        ):
            with suppress(InferProfError):
                step()

    return target
