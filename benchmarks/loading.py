"""Loading side by side with Transformers on the CPU, each time in a fresh process. For Linux.

    python benchmarks/loading.py FLOAT_MODEL --saved QUANTIZED_FOLDER... --recipes RECIPE...

The time runs from starting Python, through the imports, to the logits of eight tokens: Transformers maps its files,
and reads them only when it computes. A first round, which is not counted, warms the caches of files and kernels.
Memory is the process's peak, with the imports and the mapped files.
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import median
from time import perf_counter

TRANSFORMERS = "import transformers; model = transformers.AutoModelForCausalLM.from_pretrained({!r})"
MIXEDQ = "import mixedq; model = mixedq.load({!r}, {!r}, 'cpu')"
FIRST_LOGITS = r"""
import json, re, time, torch
with torch.inference_mode():
    model(torch.ones(1, 8, dtype=torch.long))
peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1])
weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
print(json.dumps([time.process_time(), peak / 2**20, weights / 2**20]), flush=True)
"""


def measure(code, environment):
    """Seconds, CPU seconds, and the MiB of the peak and of the weights."""
    start, command = perf_counter(), [sys.executable, "-c", code + FIRST_LOGITS]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        line, seconds = process.stdout.readline(), perf_counter() - start
    if process.returncode:
        sys.exit(f"This failed: {code}")
    return seconds, *json.loads(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the float model")
    parser.add_argument("--saved", nargs="+", default=[], help="what `mixedq quantize` made of it")
    parser.add_argument("--recipes", nargs="+", default=[], help="to quantize it with while it loads")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    contestants = {"Transformers, float": TRANSFORMERS.format(options.model)}
    contestants |= {f"mixedq, {folder}": MIXEDQ.format(folder, None) for folder in options.saved}
    contestants |= {
        f"mixedq, by the recipe {recipe}": MIXEDQ.format(options.model, recipe) for recipe in options.recipes
    }
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    for code in contestants.values():
        measure(code, environment)
    environment["HF_HUB_OFFLINE"] = "1"  # all is downloaded, and the network is not to be timed
    rounds = [[measure(code, environment) for code in contestants.values()] for _ in range(options.rounds)]
    medians = [list(map(median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]
    print(f"| median of {options.rounds} | seconds | over Transformers | CPU seconds | peak, MiB | weights, MiB |")
    print("|---" * 6 + "|")
    for name, (seconds, cpu, peak, weights) in zip(contestants, medians, strict=True):
        print(f"| {name} | {seconds:.2f} | {seconds / medians[0][0]:.2f} | {cpu:.2f} | {peak:.0f} | {weights:.0f} |")


if __name__ == "__main__":
    main()
