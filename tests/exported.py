"""The checkpoints that the vendors' exporters wrote, with their expected outputs and limits."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent / "checkpoints"


def relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


@dataclass(frozen=True)
class Exported:
    path: Path
    layer_limit: float  # these three hold in the model's dtype
    logits_limit: float
    logits_a16_limit: float
    float32_limits: tuple[float, float, float]  # the same three, when everything else runs in float32

    def __str__(self):
        return f"{self.path.parent.name}/{self.path.name}"

    @cached_property
    def expected(self):
        return load_file(self.path.with_name(f"{self.path.name}.expected.safetensors"))

    @property
    def layers(self):
        """The layers whose inputs and outputs were recorded."""
        return [name.removesuffix(".input") for name in self.expected if name.endswith(".input")]

    @property
    def dtype(self):
        config = json.loads((self.path / "config.json").read_text())
        return getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")

    @property
    def quantizes_cache(self):
        return self.path.name in ("kv_c8", "fp8_kv")


def _read_limits():
    """The last columns of each README's table give the limits, by the rules that the README states."""
    for readme in sorted(ROOT.glob("*/README.md")):
        for name, row in re.findall(r"^\| `(\w+)` \|(.*)\|$", readme.read_text(), re.M):
            if not (path := readme.parent / name).is_dir():
                continue
            *_, before, last = ([float(n) for n in re.findall(r"\d+\.\d+", cell)] for cell in row.split("|"))
            if readme.parent.name == "modelslim":
                measured = [float(n.strip(" <")) for n in row.split("|")[-3].split("/")]
                yield Exported(path, *last, (max(2 * measured[0], 1e-5), last[1], max(2 * measured[2], 1e-5)))
            else:
                yield Exported(path, 6e-3, 2 * max(before[:1] + last, default=1e-2), 2e-2, (1e-5, 1e-4, 1e-5))


_ALL = {str(exported): exported for exported in _read_limits()}
EXPORTED = {name: exported for name, exported in _ALL.items() if "flux" not in name}  # the language models
DIFFUSION = {name: exported for name, exported in _ALL.items() if "flux" in name}


def fast_kernels():
    """The value of MIXEDQ_DISABLE_KERNELS that leaves the CPU only its reference kernel."""
    from mixedq.backends import backend_for

    backend = backend_for("cpu")
    return ",".join(["loop", *(kernel.name for kernel in (*backend.linear_kernels(), *backend.moe_kernels()))])


def edited_copy(name, folder, tensors=None, **json_files):
    """Copy a checkpoint, and let functions change its tensors or JSON files (by stem) in place."""
    shutil.copytree(ROOT / name, folder, dirs_exist_ok=True)
    for file in folder.glob("*.safetensors") if tensors else ():
        stored = {key: tensor.clone() for key, tensor in load_file(file).items()}
        tensors(stored)
        save_file(stored, file)
    for stem, edit in json_files.items():
        file = folder / f"{stem}.json"
        content = json.loads(file.read_text())
        edit(content)
        file.write_text(json.dumps(content))
    return folder
