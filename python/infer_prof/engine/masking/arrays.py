"""Checks the arrays that a mask is given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer_prof.engine.integers import integer_array
from infer_prof.errors import InferProfError

Ints = NDArray[np.int64]
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


def integers(name: str, values: Any) -> Ints:
    """Contiguous int64."""
    return np.require(integer_array(name, values), np.int64, ["C", "A", "E"])


def per_row(name: str, values: Any, rows: int | None = None) -> Ints:
    is_ready = type(values) is np.ndarray and values.dtype is _INT64 and values.flags.carray
    array: Ints = values if is_ready else integers(name, values)
    if array.ndim != 1 or (rows is not None and len(array) != rows):
        wanted = "batch" if rows is None else rows
        raise InferProfError(f"{name} must have the shape [{wanted}], one for each row, not {list(array.shape)}.")
    return array


def logits_of(logits: Any, vocab_size: int) -> NDArray[np.float32]:
    """The caller's own memory, never a copy."""
    array: NDArray[np.float32] = logits if isinstance(logits, np.ndarray) else _shared(logits)
    if array.dtype != _FLOAT32:
        raise InferProfError(f"The logits must be float32, not {array.dtype}. Convert them first.")
    if array.ndim != 2 or array.shape[1] != vocab_size:
        remedy = "For one row, give logits[None]." if array.ndim == 1 else "Build the automaton with their vocab_size."
        raise InferProfError(
            f"The logits must have the shape [batch, {vocab_size}], not {list(array.shape)}. "
            + (remedy if array.ndim < 3 else "Give those of the last position.")
        )
    return array


def _shared(logits: Any) -> Any:
    if not hasattr(logits, "numpy"):
        raise InferProfError(
            f"The logits must be a numpy array or a torch tensor on the CPU, not a {type(logits).__name__}."
        )
    try:
        array = logits.numpy()
        if logits.data_ptr() == array.ctypes.data or not array.size:
            return array
    except (TypeError, RuntimeError, AttributeError):
        pass
    raise InferProfError(
        "Only a float32 torch tensor on the CPU that needs no gradient can be masked in place. For other types and "
        "devices, use infer_prof.MaskLogitsProcessor."
    )
