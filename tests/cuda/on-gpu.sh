#!/usr/bin/env bash
# On a machine with a GPU: the tests of values, then the table of speeds. It runs the checkout, and installs nothing.
# Arguments go to `mixedq bench`.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU.")' || exit 2
"$python" -m pytest -q tests/cuda/test_{linear,experts,checkpoints,gpu}.py -k "not inspect"
tests=$?
"$python" -m mixedq bench --device cuda "$@" && exit $tests
