"""Quantize a model in several ways, save each, load it again and measure what it lost.

    python benchmarks/accuracy.py MODEL FOLDER --calibration valid.txt --text test.txt --text code.py \
        --case W4A16 --case portable --case llm-compressor --peer-python PEER_VENV/bin/python

Checkpoints stay in FOLDER, and one that is already there is only measured. llm-compressor pins its own
Transformers, so it runs in another environment, on the very windows that mixedq calibrates on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

WINDOW = 512
CASES = {
    "W4A16": ["--recipe", "W4A16"],
    "portable": ["--recipe", "W4A16", "--portable"],
    "W4A4": ["--recipe", "W4A4"],
    "bits5": ["--bits", "5"],
    "uniform5": ["--recipe", "W4A16:g16"],  # 4 bits, and a 16-bit scale for 16 weights
}
POSITIONS = ("first5", "last5")  # 4.25 bits, and 8 in as many blocks at one end as 5 bits allow
PEERS = ("llm-compressor", "llm-compressor-W4A4")


def run_peer(model, out, windows, case):
    """GPTQ with llm-compressor's defaults, at mixedq's bits: symmetric INT4 in groups of 64."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    numbers = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    inputs = numbers | {"dynamic": True} if case.endswith("W4A4") else None
    group = {"targets": ["Linear"], "weights": numbers, "input_activations": inputs}
    ids = json.loads(Path(windows).read_text())
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}),
        recipe=GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head", r"re:.*router.*", r"re:.*\.gate$"]),
        num_calibration_samples=len(ids),
        max_seq_length=WINDOW,
        output_dir=out,
    )


def command_for(case, out, options, tokenizer):
    from transformers import AutoConfig

    from mixedq.quantizer.job import SPREAD
    from mixedq.quantizer.text import Text

    if case in PEERS:
        windows = Text(options.calibration, tokenizer, SPREAD * options.tokens).windows(options.tokens, WINDOW)
        (file := options.folder / "windows.json").write_text(json.dumps(windows.tolist()))
        return [options.peer_python, __file__, "--as-peer", options.model, out, file, case]
    if case in POSITIONS:
        blocks = range(AutoConfig.from_pretrained(options.model).num_hidden_layers)
        count = round(len(blocks) * (5 - 4.25) / (8 - 4.25))
        wide = blocks[:count] if case == "first5" else blocks[-count:]
        arguments = ["--recipe", ",".join(["W4A16", *(f"layers.{index}=W8A16" for index in wide)])]
    else:
        arguments = CASES[case]
    data = ["--calibration", options.calibration, "--tokens", str(options.tokens)]
    return [sys.executable, "-m", "mixedq", "quantize", options.model, out, *arguments, *data]


def cost_of(command):
    """CPU seconds, wall seconds and peak GiB, as cells of the table."""
    start = time.perf_counter()
    _, status, usage = os.wait4((process := subprocess.Popen(command, stdout=sys.stderr)).pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return f"{usage.ru_utime + usage.ru_stime:.0f} | {time.perf_counter() - start:.0f} | {usage.ru_maxrss / 2**20:.1f}"


def remember_logits(model):
    """The float model is run once for each window, however many cases there are."""
    forward, known = model.forward, {}

    def remembered(input_ids, **options):
        if (key := tuple(input_ids[0].tolist())) not in known:
            known[key] = forward(input_ids=input_ids, **options)
        return known[key]

    model.forward = remembered
    return model


def main():
    import mixedq
    from mixedq.engines.generation import load_tokenizer
    from mixedq.quantizer.evaluation import evaluate
    from mixedq.quantizer.job import Job
    from mixedq.quantizer.text import Text

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--case", choices=[*CASES, *POSITIONS, *PEERS, "rounded"], action="append", required=True)
    parser.add_argument("--tokens", type=int, default=Job.tokens, help="to calibrate on")
    parser.add_argument("--scored", type=int, default=4096, help="tokens of each text")
    parser.add_argument("--peer-python", default=sys.executable)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = load_tokenizer(options.model)
    texts = {path.name: Text(path, tokenizer, options.scored).windows(options.scored, WINDOW) for path in options.text}
    # All are made before this process holds a model, which would count towards its children's peak memory.
    missing = [case for case in options.case if case != "rounded" and not (options.folder / case).exists()]
    costs = {case: cost_of(command_for(case, options.folder / case, options, tokenizer)) for case in missing}
    reference = remember_logits(mixedq.load(options.model, dtype=torch.float32))
    print("| case | text | bits | KL | top-1 | perplexity (float) | CPU s | wall s | GiB |\n" + "|---" * 9 + "|")
    for case in options.case:
        if case == "rounded":  # W4A16 without calibration
            model = mixedq.load(options.model, "W4A16", dtype=torch.float32)
        else:
            model = mixedq.load(options.folder / case, dtype=torch.float32)
        weights = (each for layer in model.modules() if hasattr(layer, "unpack") for each in layer.unpack().values())
        sizes = [(each.scheme.nbytes(*each.shape, torch.bfloat16), each.codes.numel()) for each in weights]
        sizes += [(layer.bytes // 2, layer.bytes // 4) for layer in mixedq.report(model) if is_float_in_block(layer)]
        nbytes, count = map(sum, zip(*sizes, strict=True))
        for name, windows in texts.items():
            result = evaluate(model, windows, reference)
            loss = f"{result.kl:.4f} | {result.top1_agreement:.1%} | {result.perplexity:.2f}"
            row = f"{case} | {name} | {8 * nbytes / count:.3f} | {loss} ({result.float_perplexity:.2f})"
            print(f"| {row} | {costs.get(case, ' | | ')} |", flush=True)
        del model


def is_float_in_block(layer):
    return layer.scheme == "FLOAT" and layer.name.endswith(("_proj", "experts"))


if __name__ == "__main__":
    run_peer(*sys.argv[2:]) if sys.argv[1:2] == ["--as-peer"] else main()
