"""A model's files, in a directory or on the Hugging Face hub."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any

from mixedq.errors import CheckpointError

LARGEST_JSON = 2**28  # the index of a trillion-parameter model has a tenth of this
TEMPLATES = "additional_chat_templates"  # the one subfolder that is part of a model
LFS_POINTER = b"version https://git-lfs"


@dataclass
class Folder:
    """For a hub model, `path` is its snapshot in the hub's cache, which fills as files are fetched."""

    location: str  # as the user wrote it
    path: Path
    files: set[str]
    repo: str | None = None
    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = field(default=None, repr=False)

    @staticmethod
    def open(
        location: str | os.PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        cache_dir: str | None = None,
    ) -> "Folder":
        """Find a model. From the hub, only its JSON files are downloaded."""
        path, subfolder = Path(location).expanduser(), subfolder or ""
        if path.is_file():
            raise CheckpointError(f"{location} is a file. Give the model's folder, {path.parent}.")
        if not path.is_dir():
            return _open_hub(str(location), revision, token, subfolder, cache_dir)
        if not (path / subfolder).is_dir():
            raise CheckpointError(f"{location} has no subfolder {subfolder!r}.")
        return Folder(str(Path(location, subfolder)), path.absolute() / subfolder, _listing(path / subfolder))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "token": None}  # configs are pickled to workers and into caches

    def name(self, file: str) -> str:
        """The file as messages name it."""
        return f"{self.location.rstrip('/')}/{file}"

    def has(self, file: str) -> bool:
        return file in self.files or (self.path / file).is_file()

    def fetch(self, file: str) -> Path:
        """The file's local path, after downloading it if need be."""
        if self.repo and not (self.path / file).exists():
            from huggingface_hub import hf_hub_download

            cache = self.path.parents[len(PurePosixPath(self.subfolder).parts) + 2]
            try:
                hf_hub_download(
                    self.repo, file, subfolder=self.subfolder, revision=self.revision, token=self.token, cache_dir=cache
                )
            except Exception as error:  # the hub's client raises its HTTP library's errors too
                raise CheckpointError(f"{self.name(file)} could not be downloaded: {error}") from error
        return self.path / file

    def peek(self, file: str) -> BufferedReader:
        """Open a file to read a little of it, without downloading the rest."""
        if self.repo and not (self.path / file).exists():
            from huggingface_hub import HfFileSystem

            remote = f"{self.repo}@{self.revision}/{PurePosixPath(self.subfolder, file)}"
            return HfFileSystem(token=self.token).open(remote, "rb", block_size=2**16)
        return (self.path / file).open("rb")

    def json(self, file: str) -> dict[str, Any]:
        """A JSON object, or an empty one if there is no such file."""
        if not self.has(file):
            return {}
        try:
            if (path := self.fetch(file)).stat().st_size > LARGEST_JSON:
                raise CheckpointError(f"{self.name(file)} is past the limit of {LARGEST_JSON >> 20} MiB for JSON.")
            return parse_json(path.read_bytes(), self.name(file))
        except OSError as error:
            raise CheckpointError(f"{self.name(file)} cannot be read: {error.strerror}.") from error


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    refuse_pointer(data, name)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}. Repair it or download it again.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} must hold a JSON object. Repair it or download it again.")
    return value


def refuse_pointer(start: bytes, name: str) -> None:
    if start.startswith(LFS_POINTER):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def _listing(path: Path) -> set[str]:
    entries = [*path.iterdir(), *path.glob(f"{TEMPLATES}/*")]
    return {e.relative_to(path).as_posix() for e in entries if e.is_file() and not e.name.startswith(".")}


def _open_hub(
    repo: str, revision: str | None, token: str | bool | None, subfolder: str, cache_dir: str | None
) -> Folder:
    from huggingface_hub import list_repo_files, snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            snapshot = Path(
                snapshot_download(repo, revision=revision, token=token, cache_dir=cache_dir, allow_patterns="*.json")
            )
    except HFValidationError as error:
        raise CheckpointError(f"There is no folder {repo}, and that is no name of a hub model.") from error
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise CheckpointError(f"There is no folder {repo}, and the hub did not give that model: {reason}") from error
    path = snapshot / subfolder
    if not path.is_dir():
        raise CheckpointError(f"{repo} has no model in the subfolder {subfolder!r}.")
    files = _listing(path)
    with suppress(Exception):  # offline, what is in the cache has to do
        remote = map(PurePosixPath, list_repo_files(repo, revision=snapshot.name, token=token))
        folders = PurePosixPath(subfolder), PurePosixPath(subfolder, TEMPLATES)
        files |= {str(file.relative_to(subfolder)) for file in remote if file.parent in folders}
    return Folder(str(PurePosixPath(repo, subfolder)), path, files, repo, snapshot.name, subfolder, token)
