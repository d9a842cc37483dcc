"""Names what a file is when it is not the model's file that its name promises."""

import re
from collections.abc import Iterable
from pathlib import Path

from infer_prof._core import Checkpoint
from infer_prof.errors import ModelError
from infer_prof.models.spec import Spec

_AGAIN = "Download it again"
# How a file starts -> what it is, and the remedy.
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    (b"<!doctype html", b"<html"): "a web page, not the file itself. Download it by a link with /resolve/, not /blob/",
    (b"PK\x03\x04", b"\x80\x02\x8a\x0a"): "a zip archive or a PyTorch pickle. Unpack it, or convert it to safetensors",
    (b"lmgg", b"fmgg", b"tjgg"): "in the old GGML format. Download the model as a GGUF",
}
_UNFINISHED = (".aria2", ".part", ".partial", ".crdownload", ".download", ".incomplete")
_LAYER = re.compile(r"^(?:(?:model|language_model|transformer)\.)*(?:layers|blk|h)\.(\d{1,9})\.")


def require_genuine(path: Path) -> None:
    """Faults in reading the file are left to its reader, which names them."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return
    for starts, what in _IMPOSTORS.items():
        if start.startswith(starts) or start.lstrip().lower().startswith(starts):
            raise ModelError(f"{path} is {what}.")
    # aria2 gives a file its full size first, so nothing else would show the holes.
    if (start and not start.strip(b"\0")) or path.with_name(f"{path.name}.aria2").exists():
        raise ModelError(f"{path} is half downloaded. {_AGAIN}.")


def with_cache_remedy(message: str) -> str:
    """Caches keep a file that they have, whatever it holds."""
    if "again" not in message or "`" in message:
        return message
    if repo := re.search(r"models--([^/\\]+)[/\\]snapshots", message):
        return (
            f"{message} Only this replaces it in the cache: hf download {repo[1].replace('--', '/')} --force-download"
        )
    if re.search(r"blobs[/\\]sha256-", message):
        return f"{message} Ollama keeps a file that it has, so `ollama rm` the model before you pull it."
    return message


def require_all_layers(names: Iterable[str], layer_count: int, origin: str) -> None:
    """`names` are those of the text model's tensors, or some of them."""
    numbers = (int(match[1]) for name in names if (match := _LAYER.search(name)))
    if (stored := max(numbers, default=-1) + 1) > layer_count:
        raise ModelError(
            f"{origin} has weights for {stored} layers, but its config counts {layer_count}, which would leave some "
            "out. Check that the config and the weights belong to one model."
        )


def require_filled(spec: Spec, checkpoint: Checkpoint, origin: str) -> None:
    """A download that was given its full size first has zeros where it did not get to.

    Merged models zero the matrices that write to the residual stream, and tables have padding, so those are not asked.
    """
    present = checkpoint.tensors()
    roles = ["q", "qkv", "k", "v", "gate", "up", "gate_up", "delta_qkv", "delta_qkv_z", "conv_in", "head"]
    roles += [] if spec.norm_offset else ["final_norm"]
    patterns = [spec.tensors[role] for role in roles if role in spec.tensors]
    for name in dict.fromkeys(pattern.format(layer) for layer in range(len(spec.layers)) for pattern in patterns):
        if name in present and (shape := present[name][1]):
            rows = shape[0] if len(shape) == 2 else 1
            if not any(checkpoint.read(name, rows * eighth // 8, 1).any() for eighth in (4, 5, 6, 7)):
                raise ModelError(f"In {origin}, the tensor {name} ends in zeros, so it is half downloaded. {_AGAIN}.")


def open_checkpoint(paths: list[Path]) -> Checkpoint:
    for path in paths:
        require_genuine(path)
    return Checkpoint(paths)


def why_absent(folder: Path) -> str | None:
    """What shows that a folder once had, or was about to get, more files."""
    entries = [*sorted(folder.glob("*")), *folder.glob(".cache/huggingface/download/*.incomplete")]
    if folder.parent.name == "snapshots":
        entries += folder.parent.parent.glob("blobs/*.incomplete")
    for entry in entries:
        if entry.suffix in _UNFINISHED:
            return f"Its download is half finished ({entry.name}). Finish it."
        if entry.is_symlink() and not entry.exists():
            return f"{entry.name} is a link to a file that is gone. Copy a hub cache's folders with `cp -rL`."
    names = [entry.name for entry in entries]
    if "adapter_config.json" in names:
        return "It is a LoRA adapter. Name its base model, or merge the two with peft's merge_and_unload."
    if any(name.endswith(".safetensors") and "-of-" in name for name in names) and not any("index" in n for n in names):
        return f"It has shards but not their index, so its download is half finished. {_AGAIN}."
    return None
