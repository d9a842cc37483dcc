"""Finds data sets, and deals their items out to samples."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from infer_prof import files
from infer_prof.commands.kv.tasks.words import Rng
from infer_prof.errors import InferProfError, cause_of


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def download(repo: str, name: str) -> Path:
    """A file of a data set on the Hugging Face hub. What is in its cache is used with no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repo, name, repo_type="dataset"), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repo, name, repo_type="dataset"))
    except Exception as error:  # The client lets the errors of its HTTP library through.
        cause = cause_of(error.__cause__ or error)
        raise InferProfError(
            f"Can't download {name} of the data set {repo} ({cause}). Fetch it another way, and name it with --data."
        ) from error


def locate(given: str, names: Sequence[str]) -> Path:
    """The file itself, or the first of `names` that the folder holds."""
    path = files.expanded(given)
    try:
        if not path.is_dir():
            return path
        found = next((path / name for name in names if (path / name).is_file()), None)
    except OSError as error:
        raise InferProfError(f"Can't read {given}: {error.strerror}. Check the path.") from None
    if found is None:
        lacking = f" without {' or '.join(names)}" if names else ""
        raise InferProfError(f"{given} is a folder{lacking}. Name the data file itself.")
    return found


def deal(total: int, samples: int, seed: int, index: int) -> int:
    """Which of `total` items a sample gets. Consecutive seeds get consecutive stretches of one fixed shuffle."""
    return Rng("deal").shuffled(range(total))[(seed * samples + index) % total]


def require_enough(what: str, total: int, samples: int, seeds: Iterable[int], remedy: str) -> None:
    """An item that ran twice would count as two independent samples, and make intervals too narrow."""
    if (needed := samples * len(list(seeds))) > total:
        raise InferProfError(f"{what}, but the run needs {needed}, one for each sample of each seed. {remedy}")
