"""KV policies as users write them. The engine declares each policy's options, and checks their ranges."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from infer_prof import _core, options
from infer_prof.errors import InferProfError

_TYPES = {int: Annotated[int, Field(ge=0, le=2**63 - 1)], float: float, bool: bool}


@dataclass(frozen=True)
class Policy:
    name: str
    options: dict[str, float]
    """All of them, defaults included. Some are whole numbers or booleans."""
    label: str
    """The name with the options that were given. It parses to the same policy."""
    observed: int
    """How many of the context's last queries it needs."""

    def to_json(self) -> str:
        return json.dumps({self.name: self.options})


class Entries(NamedTuple):
    """What one layer holds, in the order of the positions."""

    positions: NDArray[np.uint32]
    """[heads, entries]"""
    bits: NDArray[np.uint8]
    """[heads, entries]"""
    keys: NDArray[np.float32]
    """[heads, entries, head_dim], as attention reads them."""
    values: NDArray[np.float32]


@functools.cache
def _option_types() -> dict[str, type]:
    return {
        name: dataclasses.make_dataclass(name, [(key, _TYPES[type(value)], value) for key, value in defaults.items()])
        for policy in json.loads(_core.kv_policies())
        for name, defaults in policy.items()
    }


def names() -> list[str]:
    return list(_option_types())


def sweep(text: str) -> list[Policy]:
    """A comma before `key=` starts the next option, and any other comma adds a value: `snapkv:keep=0.5,0.25,pool=7`."""
    if not isinstance(text, str):
        raise InferProfError(f'A KV policy is a str such as "snapkv:keep=0.25", not {type(text).__name__}.')
    return sweep_of(*options.split(text))


def sweep_of(name: str, given: dict[str, str]) -> list[Policy]:
    if (name := name.lower()) not in _option_types():
        raise options.unknown("KV policy", name, names())
    return [_policy(name, values) for values in options.sweep(name, given)]


def parse(text: str) -> Policy:
    policy, *others = sweep(text)
    if others:
        raise InferProfError(
            f"{text} is a list of policies, and one is needed here. Choose one, such as {policy.label}. "
            "A decimal number is written with a point."
        )
    return policy


def _policy(name: str, given: dict[str, str]) -> Policy:
    values = dataclasses.asdict(options.build(_option_types()[name], name, given))
    label = options.join(name, {key: json.dumps(values[key]).removesuffix(".0") for key in given})
    return Policy(name, values, label, _core.check_kv_policy(json.dumps({name: values})))
