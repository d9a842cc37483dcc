"""KV policies on the native engine and on torch, behind one protocol."""

from infer_prof.commands.kv.backends.native import NativeBackend
from infer_prof.commands.kv.backends.protocol import Backend
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.models import Source, resolve
from infer_prof.runtimes import registry
from infer_prof.runtimes.native import LoadedModel, NativeOptions, NativeRuntime
from infer_prof.runtimes.protocol import RuntimeSpec, Setup, Unavailable
from infer_prof.runtimes.torch.runtime import TorchRuntime


def _parsed(runtime: str) -> RuntimeSpec:
    spec = registry.parse(runtime)
    if spec.name not in ("native", "torch"):
        raise InferProfError(f"{spec.name} has no KV policies. Use -r native or -r torch.")
    return spec


def source_of(runtime: str, setup: Setup) -> Source:
    """The model that `open_backend` would find, for a machine that need not have the runtime or its device."""
    return resolve(_parsed(runtime).options.model or setup.model or "")


def open_backend(runtime: str, setup: Setup, loaded: Model | None = None) -> Backend:
    """Finds the model's files, and loads no weights. `loaded` is a model of the caller's, in place of `setup.model`."""
    spec = _parsed(runtime)
    try:
        if spec.runtime_type is NativeRuntime:
            if loaded and spec.options != NativeOptions():
                raise InferProfError(f"A loaded model can't take the options of {spec.label}. Give its name instead.")
            options = NativeOptions(loaded=LoadedModel(loaded, is_cold=False)) if loaded else spec.options
            return NativeBackend(NativeRuntime(options, setup))
        if loaded:
            raise InferProfError("A loaded model runs on the native engine alone. Give torch the model's name.")
        torch_runtime = TorchRuntime(spec.options, setup)
        # Only now, since the runtime says how to install torch.
        from infer_prof.commands.kv.backends.torch import TorchBackend

        return TorchBackend(torch_runtime)
    except Unavailable as error:
        raise InferProfError(str(error)) from None
