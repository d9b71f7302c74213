"""Tensor parallelism over two gloo ranks on loopback."""

import subprocess
import sys

import pytest
from torch import nn

import mixedq
from tests.diffusion.ranks import LOOPBACK, run_ranks
from tests.diffusion.tiny import language_model, tokenizers


@pytest.mark.parametrize("marks", ["not full", pytest.param("full", marks=pytest.mark.full)])
def test_two_ranks(tmp_path, marks):
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", "-m", marks, "-p", "no:cacheprovider"]
    command.append("tests/diffusion/on_ranks.py")
    run_ranks(lambda rank: [*command, f"--basetemp={tmp_path}/{rank}"], 2, tmp_path, RENDEZVOUS=f"{tmp_path}/store")


def test_torchrun_answers_once_and_as_one_rank_does(tmp_path):
    tokenizer, model = tokenizers()[1], language_model(vocab_size=30)
    model.generation_config.update(suppress_tokens=[0, 1, 2, 3])
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path)
    prompt = tokenizer("a cat", return_tensors="pt")
    tokens = mixedq.load(tmp_path, "W8A16", "cpu", "float32").generate(**prompt, max_new_tokens=8)[0, -8:]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    run = ["-m", "mixedq", "run", tmp_path, "a cat", "--recipe=W8A16", "--max-tokens=8", "--dtype=float32", "--report"]
    done = subprocess.run([*torchrun, *run, "--device=cpu"], env=LOOPBACK, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{tokenizer.decode(tokens)}\n"


def test_without_ranks():
    with pytest.raises(mixedq.MixedQError, match="init_process_group"):
        mixedq.parallelize(nn.Sequential(nn.Linear(4, 4)))
