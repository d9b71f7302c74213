#!/usr/bin/env bash
# The library through which stock Transformers loads what `mixedq quantize` saves.
set -euo pipefail
.venv/bin/python -m pip install --quiet --no-deps compressed-tensors==0.20.1
.venv/bin/python -m pip install --quiet loguru pydantic psutil
