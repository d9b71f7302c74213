"""Safetensors files: which ones hold the weights, what their headers say, and their tensors."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import filter as matching
from math import prod
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

import torch
from torch import Tensor

from mixedq.backends.memory import allocate
from mixedq.errors import CheckpointError
from mixedq.formats.folder import LFS_POINTER, Folder, parse_json, refuse_pointer

LARGEST_HEADER = 100_000_000  # safetensors' own limit
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}  # fmt: skip
_REQUESTS = 8  # at a time, for headers on the hub
_NAMED_FILES = 10
_REUSED_BYTES = 2**25  # the heap reuses smaller blocks, which beats any fresh page
_AGAIN = "Download or export it again."


class TensorInfo(NamedTuple):
    file: str
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def read_headers(folder: Folder, stems: Sequence[str]) -> dict[str, TensorInfo]:
    """Every tensor of the first set of files that one of `stems` names. A folder without any gives none."""
    if not any(file.endswith(".safetensors") for file in folder.files):
        return {}
    index, listed, files = _weight_files(folder, stems)
    infos: dict[str, TensorInfo] = {}
    for file, header in _headers(folder, index, files).items():
        for name, info in header.items():
            if name in infos and name not in listed:
                raise CheckpointError(
                    f"{name} is in both {folder.name(infos[name].file)} and {file}. Remove the stale file."
                )
            if name not in infos or listed[name] == file:
                infos[name] = info
    for name in sorted(listed.keys() - infos.keys())[:1]:
        raise CheckpointError(f"{folder.name(index)} lists {name}, but {listed[name]} lacks it. {_AGAIN}")
    return infos


def read_tensor(folder: Folder, info: TensorInfo) -> Tensor:
    """A copy in memory. A mapped file would count towards the process's memory until its last tensor went."""
    folder.fetch(info.file)
    return peek_tensor(folder, info)


def peek_tensor(folder: Folder, info: TensorInfo) -> Tensor:
    """One tensor, without downloading the rest of its file."""
    is_large = info.nbytes >= _REUSED_BYTES
    data = (
        allocate((info.nbytes,), torch.uint8) if is_large else torch.empty(info.nbytes, dtype=torch.uint8, device="cpu")
    )
    try:
        with folder.peek(info.file) as file:
            file.seek(info.offset)
            if file.readinto(data.numpy().data) != info.nbytes:
                raise CheckpointError(f"{folder.name(info.file)} was cut short while it was being read. {_AGAIN}")
    except OSError as error:
        raise CheckpointError(f"{folder.name(info.file)} cannot be read: {error}.") from error
    return data.view(info.dtype).view(info.shape) if info.nbytes else torch.empty(info.shape, dtype=info.dtype)


def _weight_files(folder: Folder, stems: Sequence[str]) -> tuple[str, dict[str, str], list[str]]:
    names = sorted(folder.files)
    for stem in (*stems, "*"):
        if indexes := matching(names, f"{stem}.safetensors.index.json"):
            listed = _read_index(folder, indexes[0])
            return indexes[0], listed, sorted(set(listed.values()))
        if files := matching(names, f"{stem}.safetensors"):
            return "", {}, files
    raise AssertionError("'*' matches any weight file")


def _read_index(folder: Folder, index: str) -> dict[str, str]:
    listed = folder.json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise CheckpointError(f"{folder.name(index)} has no weight_map from tensors to files. {_AGAIN}")
    for file in sorted(set(listed.values())):
        # By name, not by resolved path: the hub's cache links each file to a blob elsewhere.
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(file), PureWindowsPath(file))):
            raise CheckpointError(f"{folder.name(index)} names {file}, which is outside the folder. {_AGAIN}")
    return listed


def _headers(folder: Folder, index: str, files: list[str]) -> dict[str, dict[str, TensorInfo]]:
    """All the headers, or an error with a line for each damaged file."""

    def attempt(file: str) -> dict[str, TensorInfo] | str:
        if not folder.has(file):
            return f"{folder.name(index)} names {file}, which is missing. Download that file."
        try:
            return _header(folder, file)
        except CheckpointError as error:
            return str(error)

    with ThreadPoolExecutor(_REQUESTS if folder.repo else 1) as pool:
        headers = dict(zip(files, pool.map(attempt, files), strict=True))
    if damage := [header for header in headers.values() if isinstance(header, str)]:
        more = [f"{len(damage) - _NAMED_FILES} more files are missing or damaged."] if damage[_NAMED_FILES:] else []
        raise CheckpointError("\n".join(damage[:_NAMED_FILES] + more))
    return {file: header for file, header in headers.items() if not isinstance(header, str)}


def _header(folder: Folder, file: str) -> dict[str, TensorInfo]:
    name = folder.name(file)
    try:
        with folder.peek(file) as stream:
            refuse_pointer(start := stream.read(len(LFS_POINTER)), name)
            length, size = int.from_bytes(start[:8], "little"), stream.seek(0, 2)
            if length > LARGEST_HEADER:
                raise CheckpointError(f"{name} is not a safetensors file. {_AGAIN}")
            if size < 8 + length:
                raise CheckpointError(f"{name} is cut short: it ends within its header. {_AGAIN}")
            stream.seek(8)
            header = parse_json(stream.read(length), f"The header of {name}")
    except OSError as error:
        raise CheckpointError(f"{name} cannot be read: {error}.") from error
    header.pop("__metadata__", None)
    infos = {}
    for tensor, entry in header.items():
        try:
            (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
            info = TensorInfo(file, 8 + length + begin, DTYPES[entry["dtype"]], shape)
            valid = all(type(n) is int and n >= 0 for n in (begin, end, *shape)) and end - begin == info.nbytes
        except (KeyError, TypeError, ValueError):
            valid = False
        if not valid:
            raise CheckpointError(f"{name} has an unreadable entry for {tensor}: {str(entry)[:200]}. {_AGAIN}")
        infos[tensor] = info
    if (needed := max((info.offset + info.nbytes for info in infos.values()), default=0)) > size:
        raise CheckpointError(f"{name} is cut short: it has {size:,} of {needed:,} bytes. {_AGAIN}")
    return infos
