"""The checkpoints that the vendors' exporters wrote, with their expected outputs and limits."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent / "checkpoints"


def relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


@dataclass(frozen=True)
class Exported:
    path: Path
    layer_limit: float
    logits_limit: float
    logits_a16_limit: float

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
    def quantizes_cache(self):
        return self.path.name in ("kv_c8", "fp8_kv")


def _read_limits():
    """Each README's table ends in the limits for a layer, `logits` and `logits_a16`."""
    for readme in sorted(ROOT.glob("*/README.md")):
        for name, *limits in re.findall(
            r"^\| `(\w+)` .*\| ([\d.]+) / ([\d.]+) / ([\d.]+) \|$", readme.read_text(), re.M
        ):
            yield Exported(readme.parent / name, *map(float, limits))


EXPORTED = {str(exported): exported for exported in _read_limits()}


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
