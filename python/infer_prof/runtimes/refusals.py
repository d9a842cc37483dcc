"""Refusals that several runtimes share."""

from infer_prof.context import require_context
from infer_prof.runtimes.protocol import Setup, Unavailable, Workload


def require_stored_weights(runtime: str, setup: Setup, stored: str | None) -> None:
    """For a runtime that runs MODEL as it is stored. The two flags say nothing of a model that its own option names."""
    remedy = f"Name a model of its own, as in -r {runtime}:model=MODEL."
    if setup.random_weights:
        raise Unavailable(f"{runtime} can't make random weights. {remedy}")
    if setup.weights not in (None, stored):
        held = f", and this model holds {stored}" if stored else ""
        raise Unavailable(f"{runtime} can't convert weights to {setup.weights}{held}. {remedy}")


def require_room(limit: int | None, workload: Workload, prompt_tokens: int) -> None:
    """Takes the prompt's real length, since the workload has only an upper bound for a user's text."""
    require_context(limit, workload.depth + prompt_tokens, workload.new_tokens, "Lower -d, -p or -n.")
