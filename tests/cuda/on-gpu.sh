#!/usr/bin/env bash
# On a machine with a GPU: the tests of values, then the table of speeds. It runs the checkout, and installs nothing.
# Arguments go to `mixedq bench`.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU.")' || exit 2
# The tests compile hundreds of kernels, which one core takes far too long for.
OMP_NUM_THREADS=1 "$python" -m pytest -q --tb=short --numprocesses auto --maxprocesses 16 --dist worksteal \
    tests/cuda/test_{linear,experts,checkpoints,gpu}.py -k "not inspect"
tests=$?
"$python" -m mixedq bench --device cuda "$@" && exit $tests
