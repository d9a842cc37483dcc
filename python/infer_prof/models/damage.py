"""Names what a file is when it is not the model's file that its name promises."""

from pathlib import Path

from infer_prof._core import Checkpoint
from infer_prof.errors import ModelError

_AGAIN = "Download it again"
# How a file starts -> what it is, and the remedy.
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    (b"<!doctype html", b"<html"): "a web page, not the file itself. Download it by a link with /resolve/, not /blob/",
    (b"PK\x03\x04", b"\x80\x02\x8a\x0a"): "a zip archive or a PyTorch pickle. Unpack it, or convert it to safetensors",
    (b"lmgg", b"fmgg", b"tjgg"): "in the old GGML format. Download the model as a GGUF",
}
_UNFINISHED = (".aria2", ".part", ".partial", ".crdownload", ".download", ".incomplete")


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
