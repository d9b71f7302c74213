"""Putting a checkpoint in its place, so that it appears whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from mixedq.errors import MixedQError
from mixedq.formats.folder import TEMPLATES

RECIPE_FILE = "mixedq_recipe.txt"
WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "*quant*_config.json", "quant_model_description*.json")
COMPANIONS = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template*", "*.model",
    "*.tiktoken", "tekken.json", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*",
    f"{TEMPLATES}*",
)  # fmt: skip
_MODEL_FILES = ("config.json", RECIPE_FILE, *WEIGHT_FILES, *COMPANIONS, ".DS_Store")


def matching(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
    return {name for name in names if any(fnmatch(name, pattern) for pattern in patterns)}


def names_in(out: Path) -> set[str]:
    if out.exists() and not out.is_dir():
        raise MixedQError(f"{out} is a file. Name a new folder.")
    return {entry.name for entry in out.glob("*")}


def check_destination(out: Path, overwrite: bool) -> None:
    """Whether `publish` may, and can, put a folder in the place of `out`."""
    if os.path.ismount(out):
        raise MixedQError(f"{out} is a mount point, which cannot be replaced. Name a new folder inside it.")
    if not (names := names_in(out)):
        return
    if not overwrite:
        raise MixedQError(f"{out} exists and is not empty. Name a new folder, or replace it with --overwrite.")
    if not ("config.json" in names and matching(names, WEIGHT_FILES)):
        raise MixedQError(f"{out} is not a model's folder, so it is not replaced. Name another folder.")
    if others := names - matching(names, _MODEL_FILES):
        raise MixedQError(f"Replacing {out} would also delete {min(others)}. Move that away, or name another folder.")


@contextmanager
def staging(out: Path, parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, on the file system of `out`. It is gone afterwards whatever happens."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{out.name[:64]}.", suffix=".partial", dir=parent) as temporary:
            (folder := Path(temporary, "new")).mkdir()
            yield folder
    except (OSError, SafetensorError) as error:
        raise MixedQError(f"{out} could not be written, and is left as it was: {error}.") from error


def publish(folder: Path, out: Path, overwrite: bool) -> None:
    """Put a staged folder in the place of `out`."""
    _sync(folder)
    check_destination(out, overwrite)  # it may have appeared meanwhile
    old = folder.with_name("old")
    try:
        if out.exists():
            out.rename(old)
        folder.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)


def merge(folder: Path, out: Path, stale: Iterable[str]) -> None:
    """Move a staged folder's files in among those of `out`, of which the `stale` ones go."""
    if not out.exists():
        publish(folder, out, overwrite=False)
        return
    _sync(folder)
    for name in ("config.json", *stale):  # nothing loads the folder while it is half old and half new
        (out / name).unlink(missing_ok=True)
    for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(out / file.name)


def _sync(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
