"""Time by component and layer."""

from collections.abc import Iterable

from typing_extensions import Unpack

from infer_prof.experiments import plan, record, timing
from infer_prof.reports import Report


def profile(
    model: plan.ModelLike | None = None,
    runtimes: plan.RuntimeLike | Iterable[plan.RuntimeLike] | None = None,
    *,
    progress: record.Progress | None = None,
    **settings: Unpack[plan.Settings],
) -> Report:
    """Times every component of every layer, in each of `runtimes` (native by default).

    Each repeat is one plain request, which gives the totals, and one instrumented request, which gives the components.
    """
    return timing.measure("profile", plan.make(model, plan.specs_of(runtimes), settings), progress)
