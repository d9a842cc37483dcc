"""RoPE frequencies from a config's RoPE parameters."""

import math

from infer_prof.models.settings import Settings
from infer_prof.models.spec import RopeSpec

_KNOWN = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def rope(parameters: Settings, head_dim: int) -> RopeSpec:
    type_key = "rope_type" if parameters.has("rope_type") else "type"
    parameters.require(type_key, "default", "linear", "llama3", "proportional")
    for key in parameters.values.keys() - _KNOWN:
        parameters.require(key)
    kind, theta = parameters.text(type_key, "default"), parameters.number("rope_theta")
    if head_dim % 2 or theta < 1:
        raise parameters.damaged(f"RoPE can't turn heads of size {head_dim} with a base of {theta}")
    frequencies = [theta ** (-pair * 2 / head_dim) for pair in range(head_dim // 2)]
    if kind == "proportional":
        turning = int(parameters.number("partial_rotary_factor", 1.0) * head_dim // 2)
        frequencies = [frequency if pair < turning else 0.0 for pair, frequency in enumerate(frequencies)]
    else:
        parameters.require("partial_rotary_factor", 1)
    if kind == "llama3":
        frequencies = [_llama3(parameters, frequency) for frequency in frequencies]
    elif kind != "default":
        factor = parameters.number("factor", 1.0 if kind == "proportional" else None)
        frequencies = [frequency / factor for frequency in frequencies]
    return RopeSpec(tuple(frequencies))


def _llama3(parameters: Settings, frequency: float) -> float:
    """Slows the pairs that turned only a few times in the training context, and leaves the fast ones alone."""
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = parameters.number("original_max_position_embeddings") * frequency / math.tau
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / parameters.number("factor"))
