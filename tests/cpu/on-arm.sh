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
    pip=(.venv/bin/pip install --quiet --target "$root/packages" --python-version 3.11 --only-binary :all:)
    pip+=(--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
    "${pip[@]}" torch==2.10.0 --no-deps # later wheels for Arm need CUDA's libraries
    "${pip[@]}" numba transformers sympy networkx jinja2 pytest hypothesis
    touch "$root/installed"
fi

spread="(neon_dot and (W8A8 or NVFP4 or FP8_BLOCK) and not STATIC) or ties or (prompts_and and 65)"
[ $# -gt 0 ] || set -- tests/cpu/test_{kernels,rounding,decoding}.py -k "$spread"
# LLVM asks /proc/cpuinfo, which an emulator may leave as the host's.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+dotprod PYTHONPATH=$root/packages:$PWD
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -m pytest "$@"
