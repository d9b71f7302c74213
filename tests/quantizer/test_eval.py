"""`mixedq eval`, against Transformers' loss and torch's KL divergence."""

import json

import pytest
import torch
from typer.testing import CliRunner

import mixedq
from mixedq.cli import app
from mixedq.errors import MixedQError
from mixedq.quantizer.evaluation import evaluate, layer_losses
from tests.quantizer import tiny

pytestmark = pytest.mark.usefixtures("no_kernels")


def command(model, *arguments):
    words = ["eval", model, "--text", tiny.TEXT, "--tokens", 512, "--window", 128, "--device", "cpu", *arguments]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_the_figures(source):
    result = json.loads(command(source(), "--recipe", "W4A16", "--json"))
    ids = torch.tensor(tiny.tokenizer()(tiny.TEXT.read_text())["input_ids"][:512]).view(4, 128)
    with torch.no_grad():
        got, want = (
            m(ids, labels=ids) for m in (mixedq.load(source(), "W4A16", "cpu", "float32"), tiny.stock(source()))
        )
    q, p = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (got, want))
    assert result["perplexity"] == pytest.approx(got.loss.exp().item(), rel=1e-4)
    assert result["float_perplexity"] == pytest.approx(want.loss.exp().item(), rel=1e-4)
    assert result["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx((p.mode == q.mode).float().mean().item(), abs=0.002)
    assert [layer["bits"] for layer in result["layers"]] == [4.25] * 14


@pytest.mark.parametrize(
    ("kind", "layer"), [("llama", "*.1.mlp.down_proj"), ("llama", "lm_head"), ("granitemoe", "*.1.*.experts")]
)
def test_a_layers_estimate_is_near_what_it_loses_alone(source, kind, layer):
    """After the last attention, tokens are independent, as the estimate takes them to be."""
    model, reference = (
        mixedq.load(source(kind), f"{layer}=W4A16", "cpu", "float32"),
        mixedq.load(source(kind), dtype="float32"),
    )
    windows = torch.randint(256, (2, 256), generator=torch.Generator().manual_seed(0))
    (loss,) = layer_losses(model, reference, windows)
    assert loss.kl == pytest.approx(evaluate(model, windows, reference).kl, rel=0.3)


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "gpt2"])
def test_rescaled_channels_are_not_taken_for_error(source, tmp_path, kind):
    worst = "transformer.h.1.mlp.c_proj" if kind == "gpt2" else "model.layers.1.self_attn.o_proj"
    tiny.quantize(source(kind), tmp_path / "out", f"W8A16,{worst}=W4A16:channel", tokens=256)
    layers = json.loads(command(tmp_path / "out", "--against", source(kind), "--json"))["layers"]
    assert max(layers, key=lambda layer: layer["kl"])["name"] == worst
    assert all(layer["error"] < 0.04 for layer in layers if ".0." in layer["name"])


def test_the_table_and_the_plot(source, tmp_path):
    text = command(source(), "--recipe", "W8A8,*.1.mlp.up_proj=W4A4", "--plot", tmp_path / "a.png", "--layers", 1)
    assert text.splitlines()[-1].startswith("model.layers.1.mlp.up_proj  W4A4_DYNAMIC   4.25")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_float_model_alone_has_only_a_perplexity(source):
    result = json.loads(command(source(), "--json"))
    assert result["perplexity"] > 1
    assert result["kl"] is None


def test_the_text_may_come_through_a_pipe(source):
    with tiny.piped_text() as pipe:
        assert command(source(), "--text", pipe) == command(source())


def test_refusals(source):
    with pytest.raises(MixedQError, match="different vocabularies"):
        command(source(), "--against", source(vocab_size=300))
    with pytest.raises(MixedQError, match="--against"):
        command(source(), "--plot", "a.png")
    with pytest.raises(MixedQError, match="plot cannot be saved"):
        command(source(), "--recipe", "W8A8", "--plot", "absent/a.png")
