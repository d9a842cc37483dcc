"""How far one run's numbers are from another's. Rows go one at a time, as a copy of all logits would be gigabytes."""

import numpy as np
from numpy.typing import NDArray

from infer_prof.commands.check.section import CheckLogits
from infer_prof.engine.likelihood import divergence, log_softmax


def token_errors(actual: NDArray[np.float32], wanted: NDArray[np.float32]) -> NDArray[np.float64]:
    """The relative L2 error of each row. Over a whole state, the few tokens with huge values would hide the rest."""
    with np.errstate(all="ignore"):
        sizes = np.array(
            [[np.linalg.norm(a - w.astype(np.float64)), np.linalg.norm(w)] for a, w in zip(actual, wanted, strict=True)]
        )
        return np.where(sizes[:, 0] == 0, 0.0, sizes[:, 0] / sizes[:, 1])


def logit_errors(actual: NDArray[np.float32], wanted: NDArray[np.float32]) -> CheckLogits | None:
    """None if a logit is not finite."""
    if not (np.isfinite(actual).all() and np.isfinite(wanted).all()):
        return None
    error_square, size_square, largest, kls = 0.0, 0.0, 0.0, []
    for actual_row, wanted_row in zip(actual, wanted, strict=True):
        ours, theirs = actual_row.astype(np.float64), wanted_row.astype(np.float64)
        error_square += float(np.square(ours - theirs).sum())
        size_square += float(np.square(theirs).sum())
        largest = max(largest, float(np.abs(ours - theirs).max()))
        kls.append(divergence(log_softmax(ours), log_softmax(theirs)))
    return {
        "relative_error": (error_square / (size_square or 1.0)) ** 0.5,
        "max_error": largest,
        "kl_mean": float(np.mean(kls)),
        "kl_max": max(kls),
        "top1_agreement": float(np.mean(actual.argmax(axis=1) == wanted.argmax(axis=1))),
    }
