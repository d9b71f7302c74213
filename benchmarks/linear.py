"""The CPU's linear layers, through `mixedq.quantize`, beside torch's kernels.

    python benchmarks/linear.py [--chart docs/linear.svg]

All contestants take turns within each round, so that a noisy machine slows them alike.
"""

import argparse
from copy import deepcopy
from functools import partial
from statistics import geometric_mean, median

import torch

import mixedq
from mixedq.backends.diagnostics.peers import peers
from mixedq.backends.timing import copies_for, seconds_per_call

CPU = torch.device("cpu")
ROUNDS = 3
FLOAT32, BFLOAT16, MEMORY = "torch float32", "torch bfloat16", "memory"


def contestants(outputs, inputs, recipes, dtype):
    """By name: copies of a layer, the type of its input, and its bytes."""
    found = {}
    for peer in peers(CPU):
        nbytes = outputs * inputs * peer.bits // 8
        found[peer.name] = [peer.build(outputs, inputs, CPU) for _ in range(copies_for(nbytes))], peer.dtype, nbytes
    for recipe in recipes:
        layer = mixedq.quantize(torch.nn.Linear(inputs, outputs, bias=False, dtype=dtype), recipe)
        nbytes = mixedq.report(layer).bytes
        found[recipe] = [deepcopy(layer) for _ in range(copies_for(nbytes))], dtype, nbytes
    return found


@torch.inference_mode()
def race(found, inputs, tokens):
    """Each contestant's median seconds, and for one token those of summing a byte of memory."""
    samples, block = {}, torch.ones(2**27) if tokens == 1 else None
    for _ in range(ROUNDS):
        for name, (layers, dtype, _) in found.items():
            x = torch.randn(tokens, inputs).to(dtype)
            layers.append(layers.pop(0))
            calls = [partial(layer, x) for layer in layers]
            samples.setdefault(name, []).append(seconds_per_call(calls, CPU, 0.04))
        if block is not None:
            samples.setdefault(MEMORY, []).append(seconds_per_call([block.sum], CPU, 0.04) / block.nbytes)
    return {name: median(times) for name, times in samples.items()}


def chart(path, tokens, speedups):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, ratios in speedups.items():
        axes.plot(tokens, ratios, marker="o", label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="tokens", ylabel="speed over torch's fastest kernel", ylim=0)
    axes.set_xticks(tokens, map(str, tokens))
    axes.minorticks_off()
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    recipes = ["W8A8", "W4A8", "W4A4", "W8A16", "W4A16", "FP8", "NVFP4", "MXFP4"]
    parser.add_argument("--recipes", nargs="+", default=recipes)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "14336x4096", "4096x14336"], help="OUTPUTSxINPUTS")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 512])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="the default is that of mixedq.load")
    parser.add_argument("--chart", help="draw the speed-ups into this file")
    options = parser.parse_args()
    backend = mixedq.backends.backend_for(CPU)
    dtype = getattr(torch, options.dtype) if options.dtype else backend.default_dtype()
    print(f"{backend.target}, {torch.get_num_threads()} threads, torch {torch.__version__}, our inputs {dtype}")

    cells, bandwidth = [], {recipe: [] for recipe in options.recipes}
    for shape in options.shapes:
        outputs, inputs = map(int, shape.split("x"))
        found = contestants(outputs, inputs, options.recipes, dtype)
        results = {tokens: race(found, inputs, tokens) for tokens in options.tokens}
        print(f"\n{shape + ', ms':28}", *(f"{tokens:8}" for tokens in options.tokens))
        for name in found:
            print(f"{name:28}", *(f"{1e3 * times[name]:8.2f}" for times in results.values()), flush=True)
        cells += results.items()
        if one := results.get(1):
            print(f"summing memory: {1e-9 / one[MEMORY]:.0f} GB/s")
            for recipe, shares in bandwidth.items():
                shares.append(found[recipe][2] * one[MEMORY] / one[recipe])
        del found

    def over(rivals, recipe, tokens=None):
        return [min(times[r] for r in rivals) / times[recipe] for count, times in cells if tokens in (None, count)]

    everyone = [peer.name for peer in peers(CPU)]
    speedups = {r: [geometric_mean(over(everyone, r, tokens)) for tokens in options.tokens] for r in options.recipes}
    print(f"\n{'over the fastest peer':22}", *(f"{tokens:6}" for tokens in options.tokens), end="")
    print("    mean  worst/float32  1 token/16 or 32 bits  bandwidth")
    for recipe, ratios in speedups.items():
        floats = f"{geometric_mean(over([FLOAT32, BFLOAT16], recipe, 1)):22.2f}" if bandwidth[recipe] else ""
        share = f"{geometric_mean(bandwidth[recipe]):10.0%}" if bandwidth[recipe] else ""
        print(f"{recipe:22}", *(f"{ratio:6.2f}" for ratio in ratios), f"{geometric_mean(ratios):7.2f}", end=" ")
        print(f"{min(over([FLOAT32], recipe)):14.2f}", floats, share)
    if options.chart:
        chart(options.chart, options.tokens, speedups)


if __name__ == "__main__":
    main()
