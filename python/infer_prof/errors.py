"""The errors that bad input raises."""


class InferProfError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class ModelError(InferProfError):
    """A model that can't be found, read or run."""


class UnsupportedModelError(ModelError):
    """A sound model whose architecture or weight type the native engine does not implement."""


class BudgetWarning(UserWarning):
    """A mask's budget ruled out the model's choice, so the output is valid but may not be what the model meant."""
