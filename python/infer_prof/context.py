"""The one rule for what fits in a model's context."""

from infer_prof import defaults
from infer_prof.errors import InferProfError


class ContextError(InferProfError):
    """More tokens than the model has positions for."""


def positions(fed_tokens: int, new_tokens: int) -> int:
    """The last new token is picked and never fed, so it takes no position."""
    return fed_tokens + max(new_tokens - 1, 0)


def default_prompt_tokens(limit: int | None, depth: int, new_tokens: int) -> int:
    """Fewer than usual if the context holds no more."""
    return max(min(defaults.PROMPT_TOKENS, (limit or defaults.MAX_TOKENS) - positions(depth, new_tokens)), 1)


def require_context(
    limit: int | None, fed_tokens: int, new_tokens: int, remedy: str, what: str = "The request"
) -> None:
    """`limit` is None for a model that states none."""
    if limit and (needed := positions(fed_tokens, new_tokens)) > limit:
        raise ContextError(f"{what} needs {needed} tokens, but the model's context holds {limit}. {remedy}")
