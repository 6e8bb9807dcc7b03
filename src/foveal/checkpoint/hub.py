"""Downloads from the Hugging Face Hub."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from foveal.checkpoint.lora import ADAPTER_CONFIG
from foveal.checkpoint.quantised.settings import converted
from foveal.errors import ModelError, writing
from foveal.progress.bars import Bar, Hidden


def is_gguf(name: str) -> bool:
    """A file's name, or a repository's with the tag by which llama.cpp picks a file, such as -GGUF:Q4_K_M."""
    return bool(re.search(r"(?i)\.gguf$|gguf:\w+$", name))


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    token: str | None = field(repr=False)
    offline: bool

    def snapshot(self) -> Path:
        """The revision's directory in the hub's cache, named after its commit. Only one config is fetched."""
        with self._explained():
            try:
                return self._download(self.revision, "config.json").parent
            except errors.EntryNotFoundError as error:
                with suppress(errors.EntryNotFoundError):
                    return self._download(self.revision, ADAPTER_CONFIG).parent
                is_absent = isinstance(error, errors.RemoteEntryNotFoundError)
                if is_absent and any(map(is_gguf, self.files(self.revision))):
                    raise converted(self.name, "GGUF") from error
                raise

    def files(self, revision: str | None) -> list[str]:
        """The names of its files. They only improve a refusal, so a failure gives an empty list."""
        if not self.offline:
            with suppress(httpx2.HTTPError, OSError):
                return HfApi(token=self.token).list_repo_files(self.name, revision=revision)
        return []

    def fetch_small(self, commit: str, names: Sequence[str]) -> None:
        """Download those of `names` that the repository has, in parallel and without a progress bar."""
        with self._explained():
            snapshot_download(
                self.name,
                revision=commit,
                allow_patterns=list(names),
                token=self.token,
                local_files_only=self.offline,
                tqdm_class=Hidden,
            )

    def fetch_large(self, commit: str, name: str) -> None:
        """Download one file if the repository has it, with a progress bar."""
        if try_to_load_from_cache(self.name, name, revision=commit) is not None:
            return  # the cache has the file, or knows that the commit lacks it, so this also works offline
        with self._explained(), suppress(errors.RemoteEntryNotFoundError):
            self._download(commit, name)

    def _download(self, revision: str | None, name: str) -> Path:
        return Path(
            hf_hub_download(
                self.name,
                name,
                revision=revision,
                token=self.token,
                local_files_only=self.offline,
                tqdm_class=Bar,
            )
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self.name
        with writing(f"{name} to {constants.HF_HUB_CACHE} (set by HF_HOME)"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # the error that follows says so
            try:
                yield
            except errors.HFValidationError as error:
                raise ModelError(
                    f"{name!r} is neither a directory nor a hub id such as owner/name. Check the spelling."
                ) from error
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                raise ModelError(self._diagnose(error)) from error
            except httpx2.HTTPError as error:
                raise ModelError(f"The download of {name} broke off ({error}). Try again.") from error
            except (RuntimeError, ValueError, OSError) as error:  # hf_xet raises any of these
                if isinstance(error, OSError) and error.errno is not None:
                    raise  # a failed write
                raise ModelError(
                    f"The download of {name} failed: {_reason(error):.300}. "
                    f"Check the network and the free space in {constants.HF_HUB_CACHE}, and try again. "
                    "If a proxy or a firewall blocks the hub's Xet storage, set HF_HUB_DISABLE_XET=1."
                ) from error

    def _diagnose(self, error: BaseException) -> str:
        name = self.name
        if isinstance(error.__cause__, errors.HfHubHTTPError):  # a refusal, reported as a cache miss
            error = error.__cause__
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then set HF_TOKEN or pass --token."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self.revision!r}. Give a branch, a tag or a commit."
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return f"{name} has no config.json, so it is not a transformers checkpoint."
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            if status not in (401, 403, 404):
                return f"The hub answered HTTP {status} for {name}. Try again later."
            return (
                f"{name} was not found: there is no such directory, and the hub has no such model that you "
                f"can access (HTTP {status}). Check the name; for a private model, set HF_TOKEN or pass "
                "--token."
            )
        if self.offline or constants.HF_HUB_OFFLINE:
            return f"{name} is not fully downloaded, and offline mode is on. Run once with the network."
        return f"{name} is not fully downloaded, and the hub cannot be reached. Check the network."


def _reason(error: Exception) -> str:
    """The error in one line, without hf_xet's nested prefixes or the signature in a URL's query."""
    line = re.sub(r"(?i)^([\w ]+ error: )+", "", " ".join(str(error).split()))
    return re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", line).rstrip(".")
