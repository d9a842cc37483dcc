"""KV policies as users write them. The engine declares each policy's options, and checks their ranges."""

import dataclasses
import functools
import itertools
import json
import math
from dataclasses import dataclass

from infer_prof import _core, options
from infer_prof.errors import InferProfError

MAX_SWEEP = 256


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


@functools.cache
def _option_types() -> dict[str, type]:
    return {
        name: dataclasses.make_dataclass(name, [(key, type(value), value) for key, value in defaults.items()])
        for policy in json.loads(_core.kv_policies())
        for name, defaults in policy.items()
    }


def names() -> list[str]:
    return list(_option_types())


def sweep(text: str) -> list[Policy]:
    """A comma before `key=` starts the next option, and any other comma adds a value: `snapkv:keep=0.5,0.25,pool=7`."""
    if not isinstance(text, str):
        raise InferProfError(f'A KV policy is a str such as "snapkv:keep=0.25", not {type(text).__name__}.')
    name, given = options.split(text)
    if (name := name.lower()) not in _option_types():
        raise options.unknown("KV policy", name, names())
    lists = [[value.strip() for value in values.split(",")] for values in given.values()]
    if (count := math.prod(map(len, lists))) > MAX_SWEEP:
        raise InferProfError(f"The lists in {name} make {count} policies. Sweep at most {MAX_SWEEP} at a time.")
    return [_policy(name, dict(zip(given, values, strict=True))) for values in itertools.product(*lists)]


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
    settings = ",".join(f"{key}={json.dumps(values[key]).removesuffix('.0')}" for key in given)
    for key, value in values.items():
        if type(value) is int:
            options.whole(f"{name} {key}", value, 0, 2**63 - 1)
    observed = _core.check_kv_policy(json.dumps({name: values}))
    return Policy(name, values, f"{name}:{settings}" if settings else name, observed)
