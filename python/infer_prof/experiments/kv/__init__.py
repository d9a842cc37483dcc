"""`kv`: what compressing the KV cache saves, and what it costs."""

from infer_prof.experiments.kv.runner import kv

__all__ = ["kv"]
