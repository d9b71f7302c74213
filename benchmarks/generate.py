"""A whole model through `mixedq.load` and `generate`, beside Transformers in float and llama.cpp.

    python benchmarks/generate.py MODEL --recipes W4A8 --floats bfloat16 float32
    python benchmarks/generate.py MODEL --recipes W4A8,lm_head=W8A8 --gguf model-Q4_0.gguf --text FILE

GGUF files need `pip install llama-cpp-python`, which builds for this processor. With a text, each contestant's
KL from the float32 model is measured on its first tokens. The contestants take turns within each round.
"""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import transformers

import mixedq

PROMPT, NEW, ROUNDS = 256, 32, 11
WINDOW, WINDOWS = 512, 4


class Clock:
    """A streamer that notes when the prompt and each new token come."""

    def __init__(self):
        self.times = []

    def put(self, tokens=None):
        self.times.append(perf_counter())

    def end(self):
        pass


class Torch:
    def __init__(self, model):
        self.model = model

    def generate(self, ids, clock):
        lengths = {"min_new_tokens": NEW + 1, "max_new_tokens": NEW + 1}
        self.model.generate(ids[None], do_sample=False, pad_token_id=0, streamer=clock, **lengths)

    def logits(self, ids):
        return self.model(ids[None]).logits[0].float()


class LlamaCpp:
    def __init__(self, path):
        from llama_cpp import Llama

        threads = {"n_threads": torch.get_num_threads(), "n_threads_batch": torch.get_num_threads()}
        self.open = lambda **more: Llama(path, n_ctx=WINDOW, flash_attn=True, verbose=False, **threads, **more)
        self.model, self.scorer = self.open(), None

    def generate(self, ids, clock):
        self.model.reset()
        clock.put()
        for _ in zip(range(NEW + 1), self.model.generate(ids.tolist(), temp=0), strict=False):
            clock.put()

    def logits(self, ids):
        self.scorer = self.scorer or self.open(logits_all=True)
        self.scorer.reset()
        self.scorer.eval(ids.tolist())
        return torch.tensor(self.scorer.scores[: len(ids)])


def float_model(name, dtype):
    return Torch(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype))


def divergences(name, text, contestants):
    """For each contestant, the KL at each position of a window."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(Path(text).read_text()[:50_000]).input_ids
    truth, totals = float_model(name, "float32"), dict.fromkeys(contestants, 0)
    for window in torch.tensor(ids[: WINDOW * WINDOWS]).split(WINDOW):
        want = truth.logits(window).log_softmax(-1)
        for label, contestant in contestants.items():
            got = contestant.logits(window).log_softmax(-1)
            totals[label] += (want.exp() * (want - got)).sum(-1) / WINDOWS
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for option in ("--recipes", "--floats", "--gguf"):
        parser.add_argument(option, nargs="+", default=[])
    parser.add_argument("--text")
    options = parser.parse_args()
    contestants = {f"mixedq {r}": Torch(mixedq.load(options.model, r, "cpu")) for r in options.recipes}
    contestants |= {f"Transformers {dtype}": float_model(options.model, dtype) for dtype in options.floats}
    contestants |= {f"llama.cpp {Path(path).stem}": LlamaCpp(path) for path in options.gguf}

    rates = {label: [] for label in contestants}
    with torch.inference_mode():
        for seed in range(ROUNDS + 1):
            ids = torch.randint(100, 10_000, (PROMPT,), generator=torch.Generator().manual_seed(seed))
            for label, contestant in contestants.items():
                contestant.generate(ids, clock := Clock())
                start, first, *_, last = clock.times
                rates[label].append((PROMPT / (first - start), NEW / (last - first)))
        print(f"{'tokens/s':50}  prompt  decode")
        for label, (_, *warm) in rates.items():
            print(f"{label:50}", *(f"{median(column):7.1f}" for column in zip(*warm, strict=True)), flush=True)
        for label, value in (divergences(options.model, options.text, contestants) if options.text else {}).items():
            print(f"{label:50} KL {value.mean():.4f}, and {value[1:].mean():.4f} after the first token")


if __name__ == "__main__":
    main()
