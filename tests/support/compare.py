"""Measures of how far logits are from a reference."""

import numpy as np

# The engine's cache is f16. Rounding transformers' own cache so gives up to 0.003 in the worst row.
F32_TOLERANCE = 0.004
# Against transformers with that rounding. What remains is values that fall on the other side of a rounding boundary.
F16_CACHE_TOLERANCE = 0.001
# AVX-512 rounds activations to bf16 for bf16 weights, in passes of over 16 tokens. In transformers that gives 0.04.
BF16_TOLERANCE = 0.07


def random_ids(count, vocab_size=512, seed=0):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def row_errors(actual, wanted):
    assert actual.shape == wanted.shape
    return np.linalg.norm(actual - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)


def error(actual, wanted):
    """The worst row's relative L2 error, so that a fault at one position shows."""
    return row_errors(actual, wanted).max()


def mean_kl(actual, wanted):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

    log_wanted = log_softmax(wanted)
    return (np.exp(log_wanted) * (log_wanted - log_softmax(actual))).sum(axis=-1).mean()


def all_logits(model, ids, chunk=None):
    return model._engine.session().feed_all(ids, chunk)
