"""The step schedule, alone and in diffusers' own loops."""

import asyncio
import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import diffusers
import pytest
import torch
from torch import nn

import mixedq
from mixedq import MixedQError, StepSchedule
from mixedq.backends.samples import random_weight
from mixedq.layers import QuantizedLinear
from mixedq.schemes import registry
from tests.diffusion.tiny import FLUX_FP8, POLICY, draw, flux_inputs, flux_pipeline, flux_with_policy, load, watch
from tests.exported import EXPORTED, relative_error

FLOAT_STEP, NATIVE_STEP = (0, 10), (5, 10)


@pytest.fixture
def flux():
    return load(FLUX_FP8.path)


@pytest.fixture
def pipeline(pipeline_folder):
    return load(pipeline_folder, "W4A4")


def watch_flux(transformer):
    return watch(transformer.transformer_blocks[0].attn.to_q)


def at(step, model):
    with torch.no_grad(), StepSchedule().step(*step):
        return model(**flux_inputs()).sample


@pytest.mark.parametrize(
    ("schedule", "pattern"),
    [(StepSchedule(), "FFFnnFFF"), (StepSchedule(), "FFFF"), (StepSchedule(0, 2), "nnFF"), (StepSchedule(0, 0), "n")],
)
def test_which_steps_are_float(schedule, pattern):
    assert "".join("nF"[schedule.is_float(index, len(pattern))] for index in range(len(pattern))) == pattern


SWITCHING = [name for name, row in registry().items() if row.activation]
QUICK = ("W8A8_DYNAMIC", "FP8_STATIC", "NVFP4")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in SWITCHING])
def test_every_scheme_switches(name):
    weight, x = (
        random_weight(registry()[name], 32, 128),
        torch.randn(4, 128, generator=torch.Generator().manual_seed(0)),
    )
    layer = QuantizedLinear.of(weight)
    modes = watch(layer)
    for step in (NATIVE_STEP, FLOAT_STEP, NATIVE_STEP):
        with StepSchedule().step(*step):
            layer(x)
    assert modes == [False, True, False]


def test_experts_switch():
    exported = EXPORTED["modelopt/moe_fp8"]
    model = StepSchedule().attach(load(exported.path))
    with StepSchedule().step(*FLOAT_STEP):
        logits = model(exported.expected["input_ids"]).logits
    assert relative_error(logits, exported.expected["logits_a16"]) < exported.float32_limits[2]


@pytest.mark.parametrize("guidance", [{}, {"true_cfg_scale": 2.0, "negative_prompt": "a dog"}], ids=["plain", "guided"])
def test_exactly_the_scheduled_steps_of_a_pipeline_switch(pipeline, guidance):
    exact, unscheduled = draw(flux_pipeline(), **guidance), draw(pipeline, **guidance)
    modes, encoder_modes = watch_flux(pipeline.transformer), watch(pipeline.text_encoder.encoder.layers[0].mlp.fc1)
    scheduled = draw(StepSchedule().attach(pipeline), **guidance)
    assert modes == [step < 3 or step >= 5 for step in range(8) for _ in range(2 if guidance else 1)]
    assert encoder_modes and not any(encoder_modes)
    assert relative_error(scheduled, exact) < relative_error(unscheduled, exact)


def test_a_loop_that_starts_midway(pipeline):
    editor = StepSchedule(1, 1).attach(diffusers.FluxImg2ImgPipeline(**pipeline.components))
    modes = watch_flux(editor.transformer)
    draw(editor, 8, image=torch.rand(1, 3, 8, 8), strength=0.5)
    draw(pipeline, 2)
    assert modes == [True, False, False, True, False, False]


def test_a_loop_over_the_progress_bar():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **blocks)
    pipeline = StepSchedule(1, 2).attach(
        mixedq.quantize(diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()), "FP8")
    )
    modes = watch(unet.mid_block.attentions[0].to_q)
    pipeline(num_inference_steps=5)
    assert modes == [True, False, False, True, True]
    hook = unet.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as _held:
        pipeline(num_inference_steps=5)
    hook.remove()
    unet(torch.randn(1, 3, 4, 4), 1)
    assert modes[5:] == [False]


def test_the_mode_is_restored_after_an_exception(pipeline):
    modes = watch_flux(pipeline.transformer)
    with pytest.raises(ZeroDivisionError):
        draw(StepSchedule().attach(pipeline), callback_on_step_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), StepSchedule().step(*FLOAT_STEP):
        raise ZeroDivisionError
    pipeline.transformer(**flux_inputs())
    assert modes == [True, False]


def test_threads_at_different_steps(flux):
    steps = [FLOAT_STEP, NATIVE_STEP]
    alone, barrier = [at(step, flux) for step in steps], Barrier(2, timeout=60)
    for block in (*flux.transformer_blocks, *flux.single_transformer_blocks):
        block.register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(at, steps, [flux, flux]))
    assert not torch.equal(*alone) and all(map(torch.equal, together, alone))


def test_tasks_at_different_steps(flux):
    async def request(step):
        with StepSchedule().step(*step):
            await asyncio.sleep(0)
            return flux(**flux_inputs()).sample

    async def both():
        return await asyncio.gather(request(FLOAT_STEP), request(NATIVE_STEP))

    assert all(map(torch.equal, asyncio.run(both()), [at(FLOAT_STEP, flux), at(NATIVE_STEP, flux)]))


def test_compiled_with_one_graph_for_each_mode(flux):
    graphs = []
    compiled = torch.compile(flux, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    alone = {step: at(step, flux) for step in (FLOAT_STEP, NATIVE_STEP, (9, 10))}
    assert torch.equal(compiled(**flux_inputs()).sample, alone[NATIVE_STEP])
    assert all(torch.equal(at(step, compiled), sample) for step, sample in alone.items())
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(at, alone, [compiled] * 3), alone.values()))
    assert len(graphs) == 2


@pytest.mark.full
def test_compiled_by_inductor(flux):
    compiled = torch.compile(flux, fullgraph=True)
    for step, name in ((FLOAT_STEP, "sample_a16"), (NATIVE_STEP, "sample"), (FLOAT_STEP, "sample_a16")):
        assert relative_error(at(step, compiled), FLUX_FP8.expected[name]) < FLUX_FP8.float32_limits[1]


def test_switching_adds_no_weight_memory(flux):
    def held():
        return {name: (tensor.data_ptr(), tensor.nbytes) for name, tensor in flux.named_buffers()}

    def live_bytes():
        gc.collect()
        tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter))
        return sum(tensor.nbytes for tensor in tensors)

    at(NATIVE_STEP, flux)
    before = held(), live_bytes()
    at(FLOAT_STEP, flux)
    assert (held(), live_bytes()) == before


def test_named_parts_stay_float(pipeline):
    double, single = watch_flux(pipeline.transformer), watch(pipeline.transformer.single_transformer_blocks[0].proj_mlp)
    draw(StepSchedule(1, 0).attach(pipeline, float_parts=["single_transformer_blocks"]), 3)
    assert (double, single) == ([True, False, False], [True] * 3)
    draw(StepSchedule(0, 0).attach(pipeline, float_parts=[]), 1)
    assert (double[3:], single[3:]) == ([False], [False])


def test_a_stored_policy_is_followed_unless_overridden(pipeline_folder, tmp_path):
    shutil.copytree(pipeline_folder, tmp_path, dirs_exist_ok=True)
    flux_with_policy(tmp_path / "transformer")
    pipeline = load(tmp_path)
    modes = watch_flux(pipeline.transformer)
    assert StepSchedule.of(pipeline) == StepSchedule(2, 1)
    draw(pipeline, 5)
    draw(StepSchedule(0, 1).attach(pipeline), 3)
    assert modes == [True, True, False, False, True, False, False, True]


def test_a_stored_policy_is_saved_again(tmp_path):
    load(flux_with_policy(tmp_path / "first")).save_pretrained(tmp_path / "second")
    described = json.loads((tmp_path / "second/config.json").read_text())["quantization_config"]
    assert described["runtime"] == {"diffusion_step_policy": POLICY}
    assert StepSchedule.of(load(tmp_path / "second")) == StepSchedule(2, 1)


def test_a_policy_for_other_components(tmp_path):
    assert StepSchedule.of(load(flux_with_policy(tmp_path, POLICY | {"scope": ["vae"]}))) is None


@pytest.mark.parametrize("mode", ["a16", "native"])
def test_a_policy_keeps_cosmos3s_reasoner_float(tmp_path, mode):
    shape = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 32, "num_hidden_layers": 1}
    model = diffusers.Cosmos3OmniTransformer(**shape, num_attention_heads=2, num_key_value_heads=2)
    model.register_to_config(quantization_config={"runtime": {"diffusion_step_policy": POLICY | {"reasoner": mode}}})
    model.save_pretrained(tmp_path)
    layers = load(tmp_path, "FP8").layers[0].named_modules()
    floating = {name.rpartition("_proj")[0] or name for name, layer in layers if getattr(layer, "float_activations", 0)}
    reasoner = {"mlp.gate", "mlp.up", "mlp.down", *(f"self_attn.to_{part}" for part in ("q", "k", "v", "out"))}
    assert floating == (reasoner if mode == "a16" else set())


@pytest.mark.parametrize(
    "change",
    [{"middle": 1}, {"schema_version": 2}, {"reasoner": "fp4"}, {"scope": "transformer"}, {"last_steps": 3},
     {"first_steps": {"count": -1, "mode": "a16"}}, {"first_steps": {"count": 1}}],
    ids=str,
)  # fmt: skip
def test_a_faulty_policy(tmp_path, change):
    with pytest.raises(mixedq.CheckpointError, match=rf"config\.json.*{next(iter(change))}"):
        load(flux_with_policy(tmp_path, POLICY | change))


@pytest.mark.parametrize("step", [(-1, 5), (5, 5), (0, 0), (1.0, 5), (True, 5), (None, None)])
def test_a_step_out_of_range(step):
    with pytest.raises(MixedQError, match="out of range"), StepSchedule().step(*step):
        pass


@pytest.mark.parametrize("fields", [{"first_step": 1}, {"first_steps": -1}, {"last_steps": True}, {"last_steps": "3"}])
def test_faulty_fields(fields):
    with pytest.raises(MixedQError, match=next(iter(fields))):
        StepSchedule.from_dict(fields)


@pytest.mark.parametrize("recipe", [None, "W4A16", "text_encoder=W8A8"])
def test_nothing_to_switch(pipeline_folder, recipe):
    with pytest.raises(MixedQError, match="nothing to switch"):
        StepSchedule().attach(load(pipeline_folder, recipe))


def test_a_mistyped_part(flux):
    with pytest.raises(MixedQError, match="'reasoner' has no layer"):
        StepSchedule().attach(flux, ["reasoner"])
