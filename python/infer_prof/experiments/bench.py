"""End-to-end speed."""

from collections.abc import Iterable, Sequence

from typing_extensions import Unpack

from infer_prof.errors import InferProfError
from infer_prof.experiments import plan, record, timing
from infer_prof.reports import Report
from infer_prof.runtimes.protocol import RuntimeSpec
from infer_prof.runtimes.torch_matrix import matrix


def bench(
    model: plan.ModelLike | None = None,
    runtimes: plan.RuntimeLike | Iterable[plan.RuntimeLike] | None = None,
    *,
    torch_matrix: bool | Sequence[str] = False,
    progress: record.Progress | None = None,
    **settings: Unpack[plan.Settings],
) -> Report:
    """Times whole requests in each of `runtimes` (native by default), and sets each against the first.

    `torch_matrix` adds torch in every mode with every attention kernel, or in those that a list of filters picks. A
    torch among `runtimes` then stands for the matrix, and gives it its options.
    """
    specs = plan.specs_of(runtimes)
    if torch_matrix:
        filters = [] if torch_matrix is True else [torch_matrix] if isinstance(torch_matrix, str) else torch_matrix
        specs = _with_matrix(specs, filters)
    return timing.measure("bench", plan.make(model, specs, settings), progress)


def _with_matrix(specs: list[RuntimeSpec], filters: Sequence[str]) -> list[RuntimeSpec]:
    base = next((index for index, spec in enumerate(specs) if spec.runtime_type.name == "torch"), None)
    if base is None:
        return specs + matrix(filters, None)
    if specs[base].options.kv:
        raise InferProfError("The torch matrix takes its KV policy from --kv, not from the runtime's kv option.")
    return specs[:base] + matrix(filters, specs[base]) + specs[base + 1 :]
