"""What is remembered between runs. Losing any of it costs only time."""

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:24]


@cache
def source_digest(folder: Path) -> str:
    """Stands for the version of the code and tables in a folder, also in a checkout."""
    return digest(*(file.read_bytes() for file in sorted(folder.iterdir()) if file.suffix in (".py", ".json")))


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixedq"
    return Path(os.environ.get("MIXEDQ_CACHE_DIR") or default)


def has_passed(key: str) -> bool:
    with suppress(OSError):
        return (cache_folder() / "passed" / key).exists()
    return False


def record_pass(key: str) -> None:
    with suppress(OSError):  # a read-only home only means checking again
        (cache_folder() / "passed").mkdir(parents=True, exist_ok=True)
        (cache_folder() / "passed" / key).touch()
