"""From logits to probabilities."""

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    """Of one row. Callers go row by row, as a copy of all logits would be gigabytes."""
    shifted: NDArray[np.float64] = logits.astype(np.float64) - float(logits.max())
    return shifted - float(np.log(np.exp(shifted).sum()))


def divergence(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> float:
    """KL(theirs ‖ ours) in nats, of two results of `log_softmax`."""
    return float(np.exp(theirs) @ (theirs - ours))


def perplexity(logits: NDArray[np.floating], ids: list[int]) -> float:
    """Row n holds the logits after `ids[n]`."""
    return float(np.exp(-np.mean([log_softmax(row)[token] for row, token in zip(logits, ids[1:], strict=False)])))
