"""The one rule for what fits in a model's context."""

from infer_prof.errors import InferProfError


class ContextError(InferProfError):
    """More tokens than the model has positions for."""


def positions(fed_tokens: int, new_tokens: int) -> int:
    """The last new token is picked and never fed, so it takes no position."""
    return fed_tokens + max(new_tokens - 1, 0)


def require_context(
    limit: int | None, fed_tokens: int, new_tokens: int, remedy: str, what: str = "The request"
) -> None:
    """`limit` is None for a model that states none."""
    if limit and (needed := positions(fed_tokens, new_tokens)) > limit:
        raise ContextError(f"{what} needs {needed} tokens, but the model's context holds {limit}. {remedy}")
