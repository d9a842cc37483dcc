"""What a DEVICE argument names: this machine, a row of the table, a saved `machine` report, or figures."""

import csv
import difflib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Annotated

from pydantic import Field

from infer_prof import files, host, options
from infer_prof.analysis import floors
from infer_prof.errors import InferProfError
from infer_prof.record.schema import Ceilings, Machine, ReportData

HERE = "this machine"
KINDS = ("cuda", "rocm", "apple", "cpu")
_GIB = 1 << 30
# llama.cpp's --fit leaves a GPU 1 GiB, macOS lends its GPU 70 to 78% of the memory, and a system needs some of a CPU's.
_USABLE: dict[str, Callable[[float], float]] = dict.fromkeys(("cuda", "rocm"), lambda size: max(size - _GIB, 0))
_USABLE |= {"apple": lambda size: 0.7 * size, "cpu": lambda size: 0.9 * size}
_FILLERS = re.compile(r"nvidia|geforce|amd|radeon|apple|instinct|[^a-z0-9]")

_Figure = Annotated[float, Field(gt=0.001, le=1e6)]


@dataclass(frozen=True)
class _Figures:
    bandwidth_gb_s: _Figure | None = None
    tflop_s: _Figure | None = None
    memory_gb: _Figure | None = None
    host: str | None = None


@dataclass(frozen=True)
class Device:
    title: str
    kind: str
    bandwidth_gb_s: float | None = None
    tflop_s: float | None = None
    """Nominal, as the bandwidth is. A measured machine has `ceilings` in their place."""
    capacity_bytes: int | None = None
    ceilings: Ceilings | None = None
    host: "Device | None" = None
    """The CPU that takes what a GPU can't hold. None is this machine."""
    given: dict[str, str] = field(default_factory=dict, compare=False)
    """The figures that were written after its title."""

    @property
    def name(self) -> str:
        return options.join(self.title, self.given)

    @property
    def has_given_peak(self) -> bool:
        return "tflop_s" in self.given

    @property
    def is_here(self) -> bool:
        return self.name == HERE

    @property
    def has_own_memory(self) -> bool:
        return self.kind in ("cuda", "rocm")


@functools.cache
def table() -> dict[str, dict[str, str]]:
    with resources.files(__package__).joinpath("devices.csv").open(encoding="utf-8") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def here() -> Device:
    """Without its ceilings, which are probed only if they are needed."""
    return Device(HERE, "cpu", capacity_bytes=host.available_memory_bytes())


def parse(given: object, load: Callable[[Path], ReportData]) -> Device:
    """`load` opens a saved report."""
    if not isinstance(given, str | Path) or not (text := str(given).strip()):
        raise InferProfError(
            f'A device is a name such as "RTX 4090", a saved machine report or figures, not {given!r}.'
        )
    if text.lower() in (HERE, "here"):
        return here()
    if files.is_there(path := files.expanded(text)) or path.suffix.lower() in (".json", ".zip"):
        return _saved(path.name, load(path)["machine"])
    name, values = options.split(text)
    figures, row = options.build(_Figures, name, values), {}
    if (kind := name.lower()) not in KINDS:
        row = table()[name := _known(name)]
        kind = row["kind"]
    bandwidth, tflop_s, memory_gb = (
        getattr(figures, key) or float(row.get(key) or 0) or None for key in ("bandwidth_gb_s", "tflop_s", "memory_gb")
    )
    if bandwidth is None:
        raise InferProfError(f"{kind} needs its figures, as in {kind}:bandwidth_gb_s=1008,tflop_s=165,memory_gb=24.")
    capacity = None if memory_gb is None else round(_USABLE[kind](memory_gb * _GIB))
    device = Device(name, kind, bandwidth, tflop_s, capacity, given=values)
    if figures.host is None:
        return device
    if not device.has_own_memory or (cpu := parse(figures.host, load)).kind != "cpu":
        raise InferProfError(f"host names the CPU beside a GPU, which {device.name} does not. Leave it out.")
    return replace(device, host=cpu)


def _saved(name: str, machine: Machine) -> Device:
    if (ceilings := floors.ceilings_at(machine, machine["threads"])) is None:
        raise InferProfError(f"{name} holds no ceilings. On that machine, run: infer-prof machine -o NEW.json")
    return Device(name, "cpu", capacity_bytes=round(_USABLE["cpu"](machine["memory_bytes"])), ceilings=ceilings)


def _known(name: str) -> str:
    """Makers' names, case, spaces and dashes don't count."""
    plain = {_FILLERS.sub("", known.lower()): known for known in table()}
    if (wanted := _FILLERS.sub("", name.lower())) in plain:
        return plain[wanted]
    nearest = [key for key in plain if wanted and wanted in key] or difflib.get_close_matches(wanted, plain, 4, 0.3)
    hint = f" The nearest are {', '.join(plain[key] for key in nearest[:6])}." if nearest else ""
    raise InferProfError(f"Unknown device {name!r}.{hint} Or give figures: cuda:bandwidth_gb_s=1008,memory_gb=24")
