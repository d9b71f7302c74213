#!/usr/bin/env bash
# The Triton that goes with torch 2.13. It compiles for GPUs and interprets kernels without one.
set -euo pipefail
.venv/bin/python -m pip install --quiet --no-deps triton==3.7.1
