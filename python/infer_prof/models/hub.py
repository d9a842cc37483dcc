"""Files on the Hugging Face hub. What is in its cache is used as it is, with no request."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub as client  # It loads each of its parts on first use.

from infer_prof.errors import ModelError, cause_of
from infer_prof.models.files import Folder, gguf_models

MAIN = "main"
_TIMEOUT_S = 15.0
_COMPARED_BYTES = 1 << 20
_COMMIT = re.compile("[0-9a-f]{40}")
_TYPE = re.compile(r"(?<![^-._/])(?:[IT]?Q\d\w*|B?F(?:16|32))(?![^-.])", re.IGNORECASE)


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
        """The file, if it is on this machine already. Never uses the network."""
        snapshot = self._snapshot()
        return Folder(snapshot).cached(name) if snapshot else None

    def cached_names(self) -> list[str]:
        snapshot = self._snapshot()
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")] if snapshot else []

    def find(self, name: str) -> Path | None:
        """The file, fetched if need be, or None if the model has no such file."""
        return self.cached(name) or (self._download(name) if name in self.names() else None)

    def names(self) -> list[str]:
        """Asks the hub once. A failure is kept too, so that a dead network costs one timeout."""
        if self._listing is None:
            try:
                info = client.HfApi().model_info(self.repo, revision=self._commit(), timeout=_TIMEOUT_S)
                self._listing = [sibling.rfilename for sibling in info.siblings or []]
            except Exception as error:  # The client lets the errors of its HTTP library through.
                self._listing = self._explain(error)
        if isinstance(self._listing, HubError):
            raise self._listing
        return self._listing

    def starts(self, name: str, sizes_bytes: Sequence[int]) -> Iterator[bytes]:
        """Ever longer starts of a file, and last all of it if it is shorter. Nothing is saved."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        start, sizes = bytearray(), list(sizes_bytes)
        url, headers = self._url(name), build_hf_headers() | {"Range": f"bytes=0-{sizes[-1] - 1}"}
        try:
            session = client.get_session()
            with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S) as reply:
                if not reply.is_success:
                    reply.read()
                    client.hf_raise_for_status(reply)
                for data in reply.iter_bytes():
                    start += data
                    if len(start) >= sizes[0]:
                        yield bytes(start)
                        if not (sizes := sizes[1:]):
                            return
        except Exception as error:  # As in `names`.
            raise self._explain(error) from error
        yield bytes(start)

    def mend(self) -> bool:
        """Downloads again each cached file that is cut off, which a plain download would keep."""
        is_mended = False
        for name, path in ((name, path) for name in self.cached_names() if (path := self.cached(name))):
            try:
                size_bytes = client.get_hf_file_metadata(self._url(name)).size
            except Exception:  # As in `names`. The caller has a fault of its own to report.
                break
            # A file that differs in other ways may have been edited on purpose.
            if size_bytes and path.stat().st_size < size_bytes and self._is_a_start(name, path):
                is_mended = bool(self._download(name, force=True))
        return is_mended

    def _is_a_start(self, name: str, path: Path) -> bool:
        with path.open("rb") as file:
            own = file.read(_COMPARED_BYTES)
        return next(self.starts(name, [_COMPARED_BYTES])).startswith(own)

    def hint(self) -> str | None:
        tags = sorted({(_TYPE.findall(stem) or re.split("[-./]", stem))[-1] for stem in gguf_models(self.names())})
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

    def _url(self, name: str) -> str:
        return client.hf_hub_url(self.repo, name, revision=self._commit())

    def _download(self, name: str, force: bool = False) -> Path:
        try:
            return Path(client.hf_hub_download(self.repo, name, revision=self._commit(), force_download=force))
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
            fault = (
                f"is not in the hub cache, and the hub can't be reached ({cause_of(error)}). "
                "Check the connection, or name a folder or a .gguf file on this machine"
            )
        return HubError(f"{self.name} {fault}.")
