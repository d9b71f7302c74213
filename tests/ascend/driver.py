"""Runs inside an engine's environment: `python -m tests.ascend.driver ENGINE`, fed a path and a job on each line.

The engine is imported once, and each job runs in a fork. It leaves its result, or its error, beside the path.
"""

import json
import os
import signal
import sys
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from tests.ascend.emulator import emulate

TIMEOUT = 900


def run(host, device, job, rank, path):
    signal.alarm(TIMEOUT)
    try:
        with ExitStack() as stack:
            options = dict(job)
            result = {"value": getattr(host, options.pop("task"))(stack, device, rank, path, **options)}
            path.with_suffix(f".{rank}.json").write_text(json.dumps(result, default=str))
    except BaseException:
        path.with_suffix(f".{rank}.json").write_text(json.dumps({"error": traceback.format_exc()}))
    os._exit(0)


def main(engine):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with emulate("a2") as device:
        host = import_module(f"tests.ascend.{engine}_host")
        host.start()
        for path, job in map(json.loads, sys.stdin):
            children = []
            for rank in range(job.get("ranks", 1) if host.FORKS_RANKS else 1):
                children.append(os.fork() or run(host, device, job, rank, Path(path)))
            for child in children:
                os.waitpid(child, 0)
            print(file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
