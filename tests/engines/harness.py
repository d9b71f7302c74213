"""Running models in the real engines, and what their results are held against."""

import json
import os
import subprocess
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

VENVS = Path(__file__).parents[2] / ".venvs"


def environment(**extra):
    """Without the caller's recipe, and with Python's cache of compiled modules on."""
    kept = {
        name: value for name, value in os.environ.items() if name not in ("MIXEDQ_RECIPE", "PYTHONDONTWRITEBYTECODE")
    }
    return kept | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"} | extra


@dataclass
class Outcome:
    results: list | None  # one for each step; None if the engine stopped
    log: str

    def __getitem__(self, step):
        assert self.results is not None, self.log[-6000:]
        return self.results[step]

    def error(self):
        """The last of mixedq's errors in the log of an engine that stopped."""
        assert self.results is None, "the engine started"
        lines = [line for line in self.log.splitlines() if "mixedq.errors." in line]
        assert lines, self.log[-6000:]
        return lines[-1]


class Engine:
    """A driver process that stays up for all tests."""

    def __init__(self, name, folder, **variables):
        self.name, self.folder, self.numbers = name, folder, count()
        command = [VENVS / name / "bin/python", Path(__file__).with_name("driver.py"), name]
        env = environment(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", VLLM_CACHE_ROOT=str(folder / "cache")) | variables
        with (folder / "driver.log").open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, text=True, env=env, cwd=folder, **pipes)

    def run(self, model, *steps, recipe=None, env=None, inside=None, **options):
        log = self.folder / f"{next(self.numbers)}.log"
        result = log.with_suffix(".json")
        options = {"model": model, "quantization": "mixedq", "dtype": "float32"} | options
        env = ({"MIXEDQ_RECIPE": recipe} if recipe else {}) | (env or {})
        job = {"options": options, "env": env, "steps": steps, "inside": inside, "log": log, "result": result}
        print(json.dumps(job, default=str), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline(), (self.folder / "driver.log").read_text()
        return Outcome(json.loads(result.read_text()) if result.exists() else None, log.read_text(errors="replace"))

    def close(self):
        self.process.communicate()


def distance(scores, logits):
    """Relative L2 between log-probabilities and logits, which differ by a constant for each token."""
    got, want = torch.tensor(scores), logits.float().reshape(-1, logits.shape[-1])
    got = got.reshape(want.shape)
    return ((got - got.mean(-1, keepdim=True) - want + want.mean(-1, keepdim=True)).norm() / want.norm()).item()
