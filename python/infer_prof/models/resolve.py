"""What a MODEL argument names."""

import os
import re
from pathlib import Path

from infer_prof.errors import ModelError
from infer_prof.models.builtin import CONFIGS
from infer_prof.models.files import Folder, LocalGguf, gguf_stem
from infer_prof.models.gguf import GgufSource
from infer_prof.models.hub import HubGguf, HubRepo
from infer_prof.models.ollama import OllamaGguf
from infer_prof.models.pretrained import BuiltInSource, TransformersSource
from infer_prof.models.source import Source

_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)(?::(?P<tag>\w[\w./-]*))?", re.ASCII)
_CHOICES = "a folder, a .gguf file, a hub id (owner/repo, or owner/repo:Q4_K_M for a GGUF) or ollama:NAME"


def resolve(model: str | os.PathLike[str] | Source) -> Source:
    """Opens no weights and uses no network. A path that exists wins over a hub id of the same spelling."""
    if isinstance(model, Source):
        return model
    if not isinstance(model, str | os.PathLike) or not str(model).removeprefix("ollama:").strip():
        raise ModelError(f"{model!r} names no model. Give {_CHOICES}.")
    argument = os.fspath(model)
    # Unlike their twins in pathlib, these never raise.
    path = os.path.expanduser(argument)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return _local(argument, Path(path).absolute())
    if argument.startswith("ollama:"):
        return GgufSource(argument, argument, OllamaGguf(argument.removeprefix("ollama:")))
    match = _HUB_ID.fullmatch(argument) if isinstance(model, str) else None
    if not match or match["repo"].endswith((".gguf", ".safetensors", ".json")):
        raise ModelError(f"There is no file or folder {argument}. Check the path, or give {_CHOICES}.")
    if match["tag"]:
        if "/" not in match["repo"]:
            raise ModelError(f"{argument} is no path and no hub id. For the model in Ollama, write ollama:{argument}.")
        return GgufSource(argument, argument, HubGguf(HubRepo(match["repo"]), match["tag"]))
    built_in = next((repo for repo in CONFIGS if repo.lower() == argument.lower()), None)
    return BuiltInSource(built_in) if built_in else TransformersSource(argument, argument, HubRepo(argument))


def _local(argument: str, path: Path) -> Source:
    if path.is_dir():
        return TransformersSource(argument, _folder_name(path.resolve()), Folder(path))
    if path.suffix in (".safetensors", ".json", ".bin"):
        raise ModelError(f"{argument} is only one of a model's files. Name its folder: {path.parent}")
    return GgufSource(argument, gguf_stem(path.name) + (".gguf" if path.suffix == ".gguf" else ""), LocalGguf(path))


def _folder_name(path: Path) -> str:
    """A snapshot in the hub's cache is named by its commit, which tells a reader nothing."""
    repo = path.parent.parent.name
    if path.parent.name == "snapshots" and repo.startswith("models--"):
        return repo.removeprefix("models--").replace("--", "/")
    return path.name
