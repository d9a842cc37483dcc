"""Files on the Hugging Face hub. What is in its cache is used as it is, with no request."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from infer_prof.errors import ModelError
from infer_prof.models.files import Folder, gguf_parts, gguf_stem

MAIN = "main"
_LISTING_TIMEOUT_S = 15.0
_COMMIT = re.compile("[0-9a-f]{40}")


class HubError(ModelError):
    """The hub did not give what was asked for."""


def snapshot_in(cache: Path, revision: str) -> Path | None:
    """Where a repository's folder in the cache keeps a revision's files, if its commit is known."""
    reference = Folder(cache).cached(f"refs/{revision}")
    commit = reference.read_text(errors="replace").strip() if reference else revision
    return cache / "snapshots" / commit if _COMMIT.fullmatch(commit) else None


class HubRepo:
    def __init__(self, repo: str, revision: str = MAIN) -> None:
        self.repo, self._revision = repo, revision
        self.name = repo if revision == MAIN else f"{repo}@{revision}"
        self._listing: list[str] | HubError | None = None

    def cached(self, name: str) -> Path | None:
        snapshot = self._snapshot()
        return Folder(snapshot).cached(name) if snapshot else None

    def cached_names(self) -> list[str]:
        snapshot = self._snapshot()
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")] if snapshot else []

    def find(self, name: str) -> Path | None:
        return self.cached(name) or (self._download(name) if name in self.names() else None)

    def names(self) -> list[str]:
        """Asks the hub once. A failure is kept too, so that a dead network costs one timeout."""
        from huggingface_hub import HfApi

        if self._listing is None:
            try:
                info = HfApi().model_info(self.repo, revision=self._commit(), timeout=_LISTING_TIMEOUT_S)
                self._listing = [sibling.rfilename for sibling in info.siblings or []]
            except Exception as error:  # The client lets the errors of its HTTP library through.
                self._listing = self._explain(error)
        if isinstance(self._listing, HubError):
            raise self._listing
        return self._listing

    def hint(self) -> str | None:
        tags = sorted({re.split(r"[-./]", stem)[-1] for stem in _gguf_models(self.names())})
        return (
            f"Name one of its GGUF files as {self.name}:TAG, where TAG is one of {', '.join(tags)}." if tags else None
        )

    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.repo.replace('/', '--')}"

    def _snapshot(self) -> Path | None:
        return snapshot_in(self._cache(), self._revision)

    def _commit(self) -> str:
        """Missing files come from the cached commit, so that config and weights belong together."""
        snapshot = self._snapshot()
        return snapshot.name if snapshot else self._revision

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repo, name, revision=self._commit()))
        except Exception as error:  # As in `names`.
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> HubError:
        from huggingface_hub import errors

        # The client reports most failed requests as a file that is not cached, with the real fault as the cause.
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        sign_in = "sign in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.OfflineModeIsEnabled):
            fault = "is not in the hub cache, and HF_HUB_OFFLINE is set. Unset it to download the model"
        elif isinstance(error, errors.GatedRepoError):
            fault = f"is gated. Accept its terms at https://huggingface.co/{self.repo}, then {sign_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            fault = "is no revision that the hub has. After the @ comes a branch, a tag or a commit"
        elif isinstance(error, errors.HFValidationError) or status in (401, 404):
            fault = f"is neither a path here nor a model on the hub. Check the spelling; for a private model, {sign_in}"
        elif status == 403:
            fault = f"was refused by the hub (403). Check the spelling and your access to it, then {sign_in}"
        elif status is not None:
            fault = f"could not be fetched: the hub answered with status {status}. Try again later"
        elif isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
            fault = f"could not be saved in {self._cache().parent}: {error.strerror}. Set HF_HOME to another folder"
        else:
            cause = str(error).partition("\n")[0] or type(error).__name__
            fault = (
                f"is not in the hub cache, and the hub can't be reached ({cause}). "
                "Check the connection, or name a folder or a .gguf file on this machine"
            )
        return HubError(f"{self.name} {fault}.")


def _gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """Stem -> the names of its parts. Vision projectors are GGUFs too, but no models."""
    return {
        gguf_stem(name): gguf_parts(name) for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()
    }


@dataclass(frozen=True)
class HubGguf:
    """The one GGUF of a repository whose name ends in a tag such as Q4_K_M."""

    repo: HubRepo
    tag: str

    def cached(self) -> bool:
        return self._cached_paths() is not None

    def fetch(self) -> list[Path]:
        if paths := self._cached_paths():
            return paths
        matches = self._matches(self.repo.names())
        if not matches:
            hint = self.repo.hint() or f"It has no GGUF files at all, so leave out :{self.tag}."
            raise ModelError(f"{self.repo.repo} has no GGUF file for {self.tag}. {hint}")
        if len(matches) > 1:
            choices = ", ".join(f"{self.repo.name}:{parts[0]}" for parts in matches)
            raise ModelError(f"Several files of {self.repo.repo} match {self.tag}. Name one of: {choices}.")
        if missing := set(matches[0]) - set(self.repo.names()):
            raise ModelError(f"{self.repo.repo} lacks {min(missing)}, a part of this GGUF. Choose another tag.")
        return [path for name in matches[0] if (path := self.repo.find(name))]

    def _cached_paths(self) -> list[Path] | None:
        matches = self._matches(self.repo.cached_names())
        paths = [path for name in matches[0] if (path := self.repo.cached(name))] if len(matches) == 1 else []
        return paths if paths and len(paths) == len(matches[0]) else None

    def _matches(self, names: Iterable[str]) -> list[list[str]]:
        models = _gguf_models(names)
        if gguf_stem(self.tag) in models:
            return [models[gguf_stem(self.tag)]]
        # The boundaries keep F16 from matching BF16, and Q4_K from matching Q4_K_M.
        ending = re.compile(rf"(^|[-._/]){re.escape(gguf_stem(self.tag))}$", re.IGNORECASE)
        return [parts for stem, parts in sorted(models.items()) if ending.search(stem)]
