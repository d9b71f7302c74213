"""What `mixedq quantize` saves, in the real engines."""

import json
import subprocess

import pytest

from tests.engines.conftest import engine, engines  # noqa: F401
from tests.engines.harness import VENVS, distance, environment
from tests.quantizer import tiny

pytestmark = pytest.mark.full
SIZES = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("kind", "recipe", "format"),
    [("llama", "W4A16,*.v_proj=W8A16", "compressed-tensors"), ("granitemoe", "W4A16", "compressed-tensors"),
     ("llama", "W8A16", "modelslim"), ("mixtral", "W4A16_NVFP4,*.self_attn=W8A16", "modelopt")],
)  # fmt: skip
def test_the_output_runs_through_mixedq(engine, source, tmp_path, kind, recipe, format):  # noqa: F811
    tiny.quantize(source(kind, **SIZES), tmp_path / "out", recipe, format=format, tokens=256)
    outcome = engine.run(tmp_path / "out", ("scores", tiny.held_out()[0, :16].tolist(), 256))
    assert distance(outcome[0], tiny.logits(tmp_path / "out")[0, :16]) < 1e-4


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_the_engines_own_readers_refuse_rotations(source, tmp_path, name):
    """Rotated experts among float layers are the hard case: SGLang looks at no format's name for those."""
    tiny.quantize(source("mixtral"), tmp_path / "rotated", "*.experts=W4A16", False)
    tiny.quantize(source("mixtral"), tmp_path / "portable", "*.experts=W4A16", False, portable=True)
    package = {"vllm": "vllm.model_executor", "sglang": "sglang.srt"}[name]
    script = f"""
import json, sys
from {package}.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
for description in json.load(sys.stdin):
    CompressedTensorsConfig.from_config(description)
    print("accepted")
"""
    configs = [json.loads((tmp_path / each / "config.json").read_text()) for each in ("portable", "rotated")]
    descriptions = json.dumps([config["quantization_config"] for config in configs])
    command = [VENVS / name / "bin/python", "-c", script]
    result = subprocess.run(command, input=descriptions, capture_output=True, text=True, env=environment())
    assert result.stdout.count("accepted") == 1, result.stderr
    assert "needs_mixedq" in result.stderr
