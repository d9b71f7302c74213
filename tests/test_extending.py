"""The examples in docs/extending.md, in a process of their own because they register things."""

import re
import subprocess
import sys
from pathlib import Path

USE_THE_FORMAT = """
import json, pathlib, sys
from safetensors.torch import save_file
folder = pathlib.Path(sys.argv[1])
(folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "row-wise"}}))
tensors = {"a.weight": weight.codes, "a.weight_scale": weight.scales, "b.weight": torch.ones(2, 2)}
save_file(tensors, folder / "model.safetensors")
checkpoint = mixedq.MixedQConfig.from_pretrained(folder).checkpoint
print(*(checkpoint.stored(layer).scheme.name for layer in "ab"))
"""


def test_the_examples_run(tmp_path):
    page = (Path(__file__).parent.parent / "docs/extending.md").read_text()
    script = tmp_path / "examples.py"
    script.write_text("\n".join([*re.findall(r"```python\n(.*?)```", page, re.S), USE_THE_FORMAT]))
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "W8A16 FLOAT\n", done.stderr
