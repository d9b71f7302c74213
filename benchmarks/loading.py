"""The time and the memory that loading takes, on Linux.

    python benchmarks/loading.py MODEL [RECIPE]
    python benchmarks/loading.py MODEL --transformers      # the float model in stock Transformers

Memory counts from after the imports, and includes compiling kernels if their cache is cold.
"""

import argparse
import re
from pathlib import Path
from time import perf_counter

import torch
import transformers

import mixedq.engines.transformers


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("--transformers", action="store_true")
    options = parser.parse_args()
    transformers.AutoModelForCausalLM.from_pretrained, transformers.PreTrainedModel, mixedq.load  # noqa: B018
    before, start = memory("VmRSS"), perf_counter()
    if options.transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    else:
        model = mixedq.load(options.model, options.recipe, "cpu")
    loaded, added = perf_counter(), memory("VmHWM") - before
    with torch.inference_mode():
        model(torch.ones(1, 8, dtype=torch.long))  # Transformers maps its files, and reads them only now
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    print(f"loaded in {loaded - start:.2f} s, first result after {perf_counter() - start:.2f} s")
    print(f"weights {weights / 2**20:.0f} MiB; loading added at most {added / 2**20:.0f} MiB, {added / weights:.2f}x")


if __name__ == "__main__":
    main()
