"""Launch settings: a table for each generation of GPU, so that nothing is tuned at start-up."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mixedq.backends.cuda.forms import capability
from mixedq.backends.kernel import Target
from mixedq.backends.memo import cache_folder
from mixedq.errors import MixedQError


class Tile(NamedTuple):
    tokens: int  # the fewest tokens that this row is for; with experts, for each expert on average
    n: int  # outputs
    m: int  # tokens
    k: int  # inputs for each step
    warps: int
    stages: int
    programs: int = 0  # K is split for as long as that starts no more programs than this
    library: bool = False  # whether a library's GEMM is quicker here, where there is one


Table = dict[str, list[Tile]]


def shipped_file(target: Target) -> Path:
    """GPUs with about 100 KB of shared memory, older or newer, share the table of sm89."""
    level = capability(target)
    generation = 100 if 100 <= level < 120 else level if level in (80, 90) else 89
    return Path(__file__).with_name(f"sm{generation}.json")


def tuned_file(target: Target) -> Path:
    return cache_folder() / "launch" / f"{target.arch}.json"


@cache
def table(target: Target) -> Table:
    """The shipped table, with the families that `mixedq bench --tune` has rewritten."""
    tuned = tuned_file(target)
    return read(shipped_file(target)) | (read(tuned) if tuned.exists() else {})


def read(file: Path) -> Table:
    try:
        rows = {family: [Tile(**row) for row in rows] for family, rows in json.loads(file.read_bytes()).items()}
        for tiles in rows.values():
            if [tile.tokens for tile in tiles] != sorted({1, *(tile.tokens for tile in tiles)}):
                raise ValueError("each family's tokens must rise from 1")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise MixedQError(f"{file} is not a launch table ({error}). Delete it to use the shipped one.") from error
    return rows


def write(file: Path, rows: Table) -> None:
    lines = {family: ",\n".join(f"    {json.dumps(tile._asdict())}" for tile in rows[family]) for family in rows}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_text("{\n" + ",\n".join(f'  "{family}": [\n{text}\n  ]' for family, text in lines.items()) + "\n}\n")
    draft.replace(file)


def tile_for(tiles: list[Tile], tokens: float) -> Tile:
    return next((tile for tile in reversed(tiles) if tile.tokens <= tokens), tiles[0])
