"""Finds a model's GGUF in Ollama's store, with no server."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from infer_prof.errors import ModelError
from infer_prof.models.settings import Settings, read_json

_MEDIA_TYPE = "application/vnd.ollama.image."


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama")]


def _manifests() -> Iterator[tuple[Path, Path]]:
    """(store, manifest), where a manifest's path ends in host/namespace/name/tag."""
    for store in _stores():
        if os.access(store, os.R_OK):
            yield from ((store, manifest) for manifest in sorted(store.glob("manifests/*/*/*/*")))


def _short_name(manifest: Path) -> str:
    namespace, name, tag = manifest.parts[-3:]
    return f"{namespace}/{name}:{tag}".removeprefix("library/")


@dataclass(frozen=True)
class OllamaGguf:
    name: str
    """`[[host/]namespace/]name[:tag]`, as Ollama takes it."""

    def cached(self) -> bool:
        return self._find() is not None

    def fetch(self) -> list[Path]:
        found = self._find()
        if not found:
            installed = ", ".join(_short_name(manifest) for _, manifest in _manifests()) or "no models"
            raise ModelError(
                f"Ollama's store ({', '.join(map(str, _stores()))}) has no model {self.name}; it holds {installed}. "
                f"Run `ollama pull {self.name}`, or set OLLAMA_MODELS to a store that you can read."
            )
        store, path = found
        manifest = Settings(read_json(path), str(path))
        layers = [Settings(layer, str(path)) for layer in manifest.array("layers", dict)]
        kinds = [layer.text("mediaType").removeprefix(_MEDIA_TYPE) for layer in layers]
        if "adapter" in kinds or "model" not in kinds:
            fault = "adds an adapter to its weights" if "adapter" in kinds else "is not stored as a GGUF"
            raise ModelError(
                f"Ollama's {self.name} {fault}, so only Ollama can run it: use -r ollama:model={self.name}"
            )
        return [self._blob(store, layer) for layer, kind in zip(layers, kinds, strict=True) if kind == "model"]

    def _blob(self, store: Path, layer: Settings) -> Path:
        digest = layer.text("digest")
        blob = store / "blobs" / digest.replace(":", "-")
        if not re.fullmatch("sha256:[0-9a-f]{64}", digest) or not os.access(blob, os.R_OK):
            raise ModelError(f"The weights of {self.name} ({blob}) can't be read. Run `ollama pull {self.name}` again.")
        return blob

    def _find(self) -> tuple[Path, Path] | None:
        *folders, last = self.name.lower().split("/")
        name, _, tag = last.partition(":")
        wanted = [*(folders or ["library"]), name, tag or "latest"]
        for store, manifest in _manifests():
            if [part.lower() for part in manifest.parts[-len(wanted) :]] == wanted:
                return store, manifest
        return None
