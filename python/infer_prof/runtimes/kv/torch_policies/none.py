"""Keeps everything, in 16 bits."""

from infer_prof.runtimes.kv.torch_policies.method import Method

METHOD = Method
