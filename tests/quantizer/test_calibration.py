"""Calibration, judged by the float model as Transformers runs it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import mixedq
from mixedq.config import MixedQConfig
from mixedq.quantizer.calibration import Calibration
from mixedq.quantizer.gptq import Moments, fit
from mixedq.quantizer.grid import blank_weight, round_weight
from mixedq.quantizer.source import Hollow, projections
from mixedq.quantizer.streams import Runner
from mixedq.quantizer.structure import trace
from mixedq.recipe import parse_scheme
from tests.exported import ROOT, relative_error
from tests.quantizer import tiny

pytestmark = pytest.mark.usefixtures("no_kernels")
CPU = torch.device("cpu")


def error(folder, original):
    return relative_error(tiny.logits(folder), tiny.logits(tiny.stock(original)))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_eight_bits_keep_every_architecture_intact(source, tmp_path, kind):
    """A rescaling that was folded into the wrong place would show many times over."""
    tiny.quantize(source(kind), tmp_path / "out", "W8A16", tokens=256)
    rounded = mixedq.load(source(kind), "W8A16", "cpu", "float32")
    assert error(tmp_path / "out", source(kind)) < max(1.5 * error(rounded, source(kind)), 0.03)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("llama", "W4A16"), ("llama", "W4A4"), ("qwen2", "W4A16:channel:plain"), ("llama", "W4A16_NVFP4"),
     ("llama", "W4A16_MXFP4"), ("granitemoe", "W4A16"), ("gpt2", "W4A16")],
)  # fmt: skip
def test_calibration_beats_rounding(source, tmp_path, kind, recipe):
    tiny.quantize(source(kind), tmp_path / "out", recipe)
    rounded = mixedq.load(source(kind), recipe, "cpu", "float32")
    assert error(tmp_path / "out", source(kind)) < 0.8 * error(rounded, source(kind))


def test_without_data_the_weights_are_those_of_the_recipe(source, tmp_path):
    tiny.quantize(source("granitemoe"), tmp_path / "out", "W4A16", calibrate=False)
    assert torch.equal(
        tiny.logits(tmp_path / "out"), tiny.logits(mixedq.load(source("granitemoe"), "W4A16", "cpu", "float32"))
    )


@pytest.mark.parametrize(
    "recipe", ["*.down_proj=W8A16", "W8A16,*.experts.1=FLOAT,*.k_proj=FLOAT", "W8A16,lm_head=W8A16"]
)
@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
def test_float_layers_take_up_their_neighbours_rescaling(source, tmp_path, kind, recipe):
    tiny.quantize(source(kind), tmp_path / "out", recipe, tokens=256)
    rounded = mixedq.load(source(kind), recipe, "cpu", "float32")
    assert error(tmp_path / "out", source(kind)) < max(1.5 * error(rounded, source(kind)), 0.03)


def test_a_tied_head_can_be_quantized(source, tmp_path):
    tiny.quantize(source(), tmp_path / "out", "lm_head=W8A16", calibrate=False)
    model = mixedq.load(tmp_path / "out", device="cpu", dtype="float32")
    assert {layer.name for layer in mixedq.report(model) if layer.scheme != "FLOAT"} == {"lm_head"}
    assert 0 < error(model, source()) < 0.02


@pytest.mark.parametrize("recipe", ["W4A16", "FP8_STATIC"])
def test_an_expert_without_tokens_is_rounded(source, tmp_path, recipe):
    model = tiny.build(tmp_path / "model", "gpt_oss")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.0.mlp.router.bias"][3] = -1000
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert "1 experts saw under 64 tokens" in tiny.quantize(model, tmp_path / "out", recipe)
    down = mixedq.load(tmp_path / "out").model.layers[0].mlp.experts.unpack()["3.down"]
    assert relative_error(down.to_float()[0], tensors["model.layers.0.mlp.experts.down_proj"][3].T) < 0.11


def test_a_few_tokens_do_not_rescale_an_expert(source, tmp_path):
    model, recipe = source("granitemoe", num_local_experts=32, num_hidden_layers=1), "W4A16:plain,*.experts.0=FLOAT"
    said = tiny.quantize(model, tmp_path / "out", recipe, tokens=256)
    got, rounded = (
        each.model.layers[0].block_sparse_moe.experts.unpack()
        for each in (mixedq.load(tmp_path / "out"), mixedq.load(model, recipe))
    )
    same = sum(torch.equal(got[f"{i}.down"].dequantize(), rounded[f"{i}.down"].dequantize()) for i in range(1, 32))
    assert same > 24
    assert f"# {same} experts saw under 64 tokens" in said


@pytest.mark.parametrize("name", ["fp8/moe", "compressed-tensors/fp8_block", "modelopt/int4_awq", "gptq-awq/gptq_int4"])
@pytest.mark.parametrize("calibrate", [False, True])
def test_the_source_may_be_quantized(tmp_path, name, calibrate):
    model = tmp_path / "model"
    model.mkdir()
    for file in (ROOT / name).iterdir():
        (model / file.name).symlink_to(file)
    tiny.tokenizer().save_pretrained(model)
    tiny.quantize(model, tmp_path / "out", "W8A8", calibrate, format="modelslim")
    expected = load_file(ROOT / f"{name}.expected.safetensors")
    converted = mixedq.load(tmp_path / "out", device="cpu", dtype="float32")
    assert {layer.scheme for layer in mixedq.report(converted)} == {"W8A8_DYNAMIC", "FLOAT"}
    assert relative_error(converted(expected["input_ids"]).logits, expected["logits_a16"]) < 0.05


def test_layers_that_a_recipe_leaves_out_keep_their_codes(tmp_path):
    model = ROOT / "compressed-tensors/w4a16_asym"
    tiny.quantize(model, tmp_path / "out", "*.down_proj=W8A8", calibrate=False)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "out"))
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items() if "down_proj" not in name)


@pytest.mark.parametrize(
    ("kind", "gains"), [("llama", [0, 1, 0, 1]), ("granitemoe", [0, 0.5, 0.5]), ("gemma2", [0] * 4)]
)
def test_the_residual_stream_is_found(source, kind, gains):
    hollow = Hollow(MixedQConfig.from_pretrained(source(kind)), CPU)
    with torch.no_grad(), hollow.opened(projections(block := hollow.blocks[0])):
        stages = trace(block, Runner(hollow, tiny.held_out()).enter(0, tiny.held_out(), None))
    assert [stage.gain for stage in stages] == pytest.approx(gains, abs=1e-3)
    assert len(stages[0].layers) == 3


def test_only_one_block_is_in_memory(source, tmp_path, monkeypatch):
    held, fit_block = [], Calibration.fit_block

    def count(self, index):
        held.append(sum(hasattr(layer, "matrix") or bool(layer.result) for layer in self.hollow.projections))
        assert sum(p.numel() for block in self.hollow.blocks for p in block.parameters()) == 3 * 2 * 128  # the norms
        fit_block(self, index)

    monkeypatch.setattr(Calibration, "fit_block", count)
    tiny.quantize(source(num_hidden_layers=3), tmp_path / "out", "W8A8", tokens=256)
    assert held == [7, 7, 7]


def test_gptq_is_the_textbook_recursion():
    """Round a column, and move the rest along a row of the inverse Hessian."""
    torch.manual_seed(0)
    x, matrix = torch.randn(4096, 96) @ torch.randn(96, 96), torch.randn(32, 96)
    moments = Moments(96, torch.float32, CPU)
    moments.add(x)
    weight = fit(matrix, blank_weight(parse_scheme("W4A16:g32:plain"), 96, CPU), moments)
    order, upper = moments.factor(32)
    assert all(len(set((group // 32).tolist())) == 1 for group in order.split(32))
    assert order[0] == x.square().sum(0).argmax()
    inverse, rest = torch.linalg.inv(upper.double() @ upper.double().T), matrix[:, order].double()
    scales, codes = weight.scales.double()[:, order // 32], torch.zeros(32, 96)
    for i in range(96):
        codes[:, i] = (rest[:, i] / scales[:, i]).round().clamp(-8, 7)
        rest -= torch.outer(rest[:, i] - codes[:, i] * scales[:, i], inverse[i] / inverse[i, i])
        inverse -= torch.outer(inverse[i], inverse[i]) / inverse[i, i]
    assert weight.scales.dtype == torch.bfloat16
    assert (codes != weight.codes[:, order]).any(1).sum() <= 1  # float32 may tip one tie


@pytest.mark.parametrize("recipe", ["W4A16:plain", "W8A16:plain", "NVFP4", "MXFP4", "FP8_BLOCK", "W4A8_AWQ:plain"])
def test_dead_inputs_zero_rows_and_short_groups(recipe):
    torch.manual_seed(0)
    x, matrix = torch.randn(512, 8) @ torch.randn(8, 200), torch.randn(16, 200)
    x[:, 5], matrix[3] = 0, 0
    blank, moments = blank_weight(parse_scheme(recipe, calibrated=True), 200, CPU), Moments(200, torch.bfloat16, CPU)
    moments.add(x)
    fitted, rounded = (weight.dequantize() for weight in (fit(matrix, blank, moments), round_weight(matrix, blank)))
    assert not fitted[3].any()
    assert relative_error(x @ fitted.T, x @ matrix.T) < relative_error(x @ rounded.T, x @ matrix.T)


def test_chance_is_not_corrected():
    """An error that the inputs cannot explain must not move the weights; one that they can must be undone."""
    torch.manual_seed(0)
    x, matrix, change = torch.randn(4096, 128), torch.randn(256, 128), torch.randn(256, 128)
    blank = blank_weight(parse_scheme("W8A16:plain"), 128, CPU)
    for errors, expected in ((22 * torch.randn(4096, 256), matrix), (x @ change.T, matrix + change)):
        moments = Moments(128, torch.float32, CPU)
        moments.add(x, errors)
        assert relative_error(fit(matrix, blank, moments).dequantize(), expected) < 0.1  # plain least squares: 22 / 64
