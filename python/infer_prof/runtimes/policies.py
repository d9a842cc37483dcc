"""Gives runtimes their KV policies, from `--kv` or from the runtime's own `kv` option."""

import dataclasses
from collections.abc import Iterable

from infer_prof import options
from infer_prof.engine import kv_policy
from infer_prof.engine.kv_policy import Policy
from infer_prof.errors import InferProfError
from infer_prof.runtimes import registry
from infer_prof.runtimes.native import NativeOptions
from infer_prof.runtimes.protocol import RuntimeSpec
from infer_prof.runtimes.torch.options import TorchOptions


def parse(text: str) -> list[RuntimeSpec]:
    """`native:kv=snapkv:keep=0.5,pool=7`: the options after `kv` that no runtime has are the policy's."""
    name, values = options.split(text)
    if "kv" not in values:
        return [registry.spec_of(name, values)]
    own = {field.name for kind in (NativeOptions, TorchOptions) for field in dataclasses.fields(kind)}
    keys = list(values)
    policy_keys = [key for key in keys[keys.index("kv") + 1 :] if key not in own]
    policy, given = options.split(values.pop("kv"), [(key, values.pop(key)) for key in policy_keys])
    return _under([registry.spec_of(name, values)], kv_policy.sweep_of(policy, given))


def with_policies(specs: list[RuntimeSpec], kv: str | Iterable[str] | None) -> list[RuntimeSpec]:
    """Each runtime under each policy, apart from those that have one of their own."""
    return _under(specs, [policy for text in options.listed(kv) for policy in kv_policy.sweep(text)])


def _under(specs: list[RuntimeSpec], policies: list[Policy]) -> list[RuntimeSpec]:
    unique, result = {policy.label: policy for policy in policies}.values(), []
    for spec in specs:
        has_own = getattr(spec.options, "kv", None) is not None
        result += [spec] if has_own or not unique else [_with_policy(spec, policy) for policy in unique]
    return result


def with_option(spec: RuntimeSpec, key: str, value: str) -> RuntimeSpec:
    """For a runtime that was given as text."""
    written = {name: text for name, text in (spec.written or {}).items() if name != "kv"}
    changed = registry.spec_of(spec.name, written | {key: value})
    return _with_policy(changed, policy) if (policy := getattr(spec.options, "kv", None)) else changed


def _with_policy(spec: RuntimeSpec, policy: Policy) -> RuntimeSpec:
    if not hasattr(spec.options, "kv"):
        if policy.name == "none":
            return spec
        name = spec.name
        raise InferProfError(
            f"{name} can't run the KV policy {policy.label}: only native and torch can. "
            f"To compare with it, give the policy to one runtime: -r native:kv={policy.label} -r {spec.label}"
        )
    label = f"{spec.label}{',' if ':' in spec.label else ':'}kv={policy.label}"
    written = None if spec.written is None else spec.written | {"kv": policy.label}
    return dataclasses.replace(spec, options=dataclasses.replace(spec.options, kv=policy), label=label, written=written)
