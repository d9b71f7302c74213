"""Tokens per second from an engine's HTTP server, on float weights and on a recipe.

tests/engines/install.sh
.venv/bin/python -m benchmarks.serving vllm
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.engines.servers import COMMANDS, Server, server

REPEATS = 2


def speed(running: Server, model: str, streams: int, tokens: int, seed: int) -> float:
    """Generated tokens over the whole request's time. The prompts differ, so no prefix is cached."""
    prompts = [f"{seed}{stream}. Write a story about the sea." for stream in range(streams)]
    request = {"model": model, "prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with closing(HTTPConnection("127.0.0.1", running.port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())["usage"]["completion_tokens"] / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--recipe", default="W4A8")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()

    speeds = {}
    for recipe in (None, options.recipe):
        with (
            tempfile.TemporaryDirectory() as folder,
            server(options.engine, options.model, Path(folder, "log"), recipe, options.dtype) as running,
        ):
            for streams in options.streams:
                speed(running, options.model, streams, 2, seed=0)
                runs = [speed(running, options.model, streams, options.tokens, 1 + n) for n in range(REPEATS)]
                speeds[recipe, streams] = max(runs)
    print(
        f"| engine | streams | {options.dtype}, tokens/s | {options.recipe}, tokens/s | ratio |\n|---|---|---|---|---|"
    )
    for streams in options.streams:
        floats, quantized = speeds[None, streams], speeds[options.recipe, streams]
        print(f"| {options.engine} | {streams} | {floats:.1f} | {quantized:.1f} | {quantized / floats:.2f} |")


if __name__ == "__main__":
    main()
