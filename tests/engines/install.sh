#!/usr/bin/env bash
# Install the official vLLM and SGLang wheels, their CPU stand-ins and mixedq into .venvs/. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/../.."
here=tests/engines
torch=torch==2.13.0

pip_install() { "$python" -m pip install --quiet --no-compile --no-warn-conflicts "$@" >&2; }

# Both wheels are CUDA builds that pin another torch, so their requirements are chosen by hand.
install_vllm() {
    pip_install --no-deps vllm==0.36.0
    "$python" $here/standins/vllm/requirements.py >"$work/requirements.txt"
    pip_install $torch numba -r "$work/requirements.txt"
}

install_sglang() {
    pip_install --no-deps sglang==1.0.1
    pip_install $torch numba -r $here/standins/sglang/requirements.txt
}

install() {
    local venv=.venvs/$1 stamp
    python=$venv/bin/python
    stamp=$(find pyproject.toml $here/install.sh "$here/standins/$1" -type f ! -name '*.pyc' | sort | xargs cat | cksum)
    [ "$stamp" != "$(cat "$venv/installed" 2>/dev/null)" ] || return 0
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
    "install_$1"
    cp -R "$here/standins/$1" "$work/" # a build writes beside its sources
    pip_install --no-deps --force-reinstall "$work/$1"
    pip_install $torch --editable .
    echo "$stamp" >"$venv/installed"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install vllm
install sglang
