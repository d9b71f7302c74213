"""Launch settings: a table for each generation of GPU, so that nothing is tuned at start-up."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mixedq.backends.cuda.forms import PANEL, generation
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
    return Path(__file__).with_name(f"sm{generation(target)}.json")


def tuned_file(target: Target) -> Path:
    return cache_folder() / "launch" / f"{target.arch}.json"


@cache
def launch_table(target: Target) -> Table:
    """The shipped table, or what `mixedq bench --tune` has made of it."""
    tuned = tuned_file(target)
    return read(shipped_file(target)) | (read(tuned) if tuned.exists() else {})


def read(file: Path) -> Table:
    try:
        rows = {family: [Tile(**row) for row in rows] for family, rows in json.loads(file.read_bytes()).items()}
        for family, tiles in rows.items():
            if [tile.tokens for tile in tiles] != sorted({1, *(tile.tokens for tile in tiles)}):
                raise ValueError(f"the tokens of {family} must rise from 1")
            if reason := next(filter(None, (fault(family, tile) for tile in tiles)), None):
                raise ValueError(f"in {family}, {reason}")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise MixedQError(f"{file} is not a launch table ({error}). Delete it to use the shipped one.") from error
    return rows


def fault(family: str, tile: Tile) -> str | None:
    """Why the kernels cannot take a row, as far as that shows without compiling."""
    if not all(isinstance(value, int) for value in tile):
        return "settings must be whole numbers"
    if any(size not in (16, 32, 64, 128, 256, 512) for size in (tile.n, tile.m, tile.k)):
        return "n, m and k must be powers of two from 16 to 512"
    if tile.warps not in (1, 2, 4, 8, 16) or tile.stages not in range(1, 9):
        return "warps must be a power of two up to 16, and stages from 1 to 8"
    least = 64 if "w8" in family or family.endswith("w16a16") else PANEL
    if tile.k < least or (family.endswith("blocks") and tile.k != PANEL):
        return "k must cover 64 bytes of codes, and equal a block"
    return None


def write(file: Path, rows: Table) -> None:
    lines = {family: ",\n".join(f"    {json.dumps(tile._asdict())}" for tile in rows[family]) for family in rows}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_text("{\n" + ",\n".join(f'  "{family}": [\n{text}\n  ]' for family, text in lines.items()) + "\n}\n")
    draft.replace(file)


def tile_for(tiles: list[Tile], tokens: float) -> Tile:
    return next((tile for tile in reversed(tiles) if tile.tokens <= tokens), tiles[0])
