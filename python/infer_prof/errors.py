"""The errors that bad input raises."""


class InferProfError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class ModelError(InferProfError):
    """A model that can't be found, read or run."""


class UnsupportedModelError(ModelError):
    """A sound model whose architecture or weight type the native engine does not implement."""


class BudgetWarning(UserWarning):
    """A mask's budget ruled out the model's choice, so the output is valid but may not be what the model meant."""


def cause_of(error: BaseException) -> str:
    """What another library says of an error, in one line and without a full stop."""
    said = getattr(error, "strerror", None) or str(error)
    return said.strip().partition("\n")[0].rstrip(".") or type(error).__name__
