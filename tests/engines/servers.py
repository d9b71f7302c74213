"""The engines' HTTP servers on loopback, started by their own commands."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.engines.harness import VENVS, environment

START_UP = 1800  # seconds, with the download
COMMANDS = {
    "vllm": "vllm serve {model} --host 127.0.0.1 --enforce-eager --max-model-len 512 --max-num-seqs 32",
    "sglang": "sglang-cpu-serve --model-path {model} --sleep-on-idle --skip-server-warmup",
}


@dataclass
class Server:
    port: int
    group: int

    def processes(self):
        """Their folders under /proc."""
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(ProcessLookupError):
                if os.getpgid(int(folder.name)) == self.group:
                    yield folder

    def memory(self):
        """The bytes that its processes hold, without mapped files."""
        lines = (line for folder in self.processes() for line in (folder / "status").read_text().splitlines())
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


@contextmanager
def server(engine, model, log, recipe=None, dtype="bfloat16"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, *arguments = (word.format(model=model) for word in COMMANDS[engine].split())
    arguments += ["--port", str(port), "--dtype", dtype, *(["--quantization", "mixedq"] if recipe else [])]
    env = environment(TORCHDYNAMO_DISABLE="1", **({"MIXEDQ_RECIPE": recipe} if recipe else {}))
    with log.open("w") as file:
        command = [VENVS / engine / "bin" / program, *arguments]
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, process_group=0)
    try:
        deadline = time.monotonic() + START_UP
        while "Application startup complete" not in (text := log.read_text(errors="replace")):
            assert process.poll() is None and time.monotonic() < deadline, text[-6000:]
            time.sleep(1)
        time.sleep(1)  # the message comes just before the port opens
        yield Server(port, process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
