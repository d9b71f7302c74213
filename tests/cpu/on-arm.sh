#!/usr/bin/env bash
# Run tests on an emulated Arm server, with Arm's own Python, torch and Numba. It needs Debian 12 and its qemu-user.
# Arguments go to pytest. Emulated compiling is slow, so the default is a spread of the CPU kernels.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/.venvs/arm

if [ ! -e "$root/installed" ]; then
    mkdir -p "$root"/apt/{lists,archives}/partial
    apt=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$root/apt")
    apt+=(-o "Dir::State::Lists=$root/apt/lists" -o Dir::State::status=/dev/null)
    apt-get "${apt[@]}" update
    apt-get "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
    # Later wheels of torch for Arm need CUDA's libraries.
    .venv/bin/pip install --quiet --target "$root/packages" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --no-deps torch==2.10.0
    .venv/bin/pip install --quiet --target "$root/packages" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numba safetensors sympy typing_extensions pytest hypothesis
    touch "$root/installed"
fi

[ $# -gt 0 ] || set -- tests/cpu/test_kernels.py -k "neon_dot and (rotated or asymmetric or NVFP4 or FP8_BLOCK or extreme)"
# LLVM asks /proc/cpuinfo, which an emulator may leave as the host's.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+dotprod PYTHONPATH=$root/packages:$PWD
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -m pytest "$@"
