#!/usr/bin/env bash
# Put the vLLM-Omni wheel, and the vLLM release that it is made for, into .venvs/omni. Safe to run again.
# The tests lay that folder over .venvs/vllm, which gives vLLM's other requirements and stays as it is.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=.venvs/omni
packages=(
    vllm-omni==0.30.0 vllm==0.30.0 diffusers==0.44.0 accelerate cache-dit==1.5.0 aenum==3.1.16
    omegaconf antlr4-python3-runtime==4.9.3 janus prettytable wcwidth lazy-importer importlib_metadata zipp
)

[ "${packages[*]}" != "$(cat $folder/installed 2>/dev/null)" ] || exit 0
rm -rf $folder
.venv/bin/python -m pip install --quiet --no-deps --no-compile --target $folder "${packages[@]}" >&2
echo "${packages[*]}" >$folder/installed
