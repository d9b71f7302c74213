"""Starting ranks that meet in a file and talk over loopback."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
LOOPBACK |= {"HF_HUB_OFFLINE": "1"}


def run_ranks(command, ranks, folder, **variables):
    logs, processes = [folder / f"{rank}.log" for rank in range(ranks)], []
    with ExitStack() as stack:
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks), **variables}
            output = stack.enter_context(log.open("w"))
            processes.append(
                subprocess.Popen(command(rank), cwd=ROOT, env=LOOPBACK | own, stdout=output, stderr=output)
            )
            stack.callback(processes[-1].kill)
        codes = [process.wait(1800) for process in processes]
    assert not any(codes), "\n".join(log.read_text()[-6000:] for log in logs)
