#!/usr/bin/env bash
# Unpack the Python files of the vendors' wheels under .venvs/ascend. Nothing is installed, so no torch changes.
# Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/../.."

unpack() {
    local folder=.venvs/ascend/$1-$2
    [ -d "$folder" ] && return
    rm -rf "$folder.part"
    .venv/bin/python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
        --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 --dest "$folder.part" "$1==$2"
    .venv/bin/python - "$folder.part" <<'PY'
import pathlib, sys, zipfile

(wheel,) = pathlib.Path(sys.argv[1]).glob("*.whl")
with zipfile.ZipFile(wheel) as archive:
    names = [name for name in archive.namelist() if name.endswith((".py", ".yaml", "/METADATA"))]
    archive.extractall(sys.argv[1], names)
wheel.unlink()
PY
    mv "$folder.part" "$folder"
}

unpack torch_npu 2.13.0
unpack vllm_ascend 0.23.0
unpack vllm 0.23.0  # the release that vllm-ascend runs on
