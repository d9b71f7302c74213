"""Compiled decoder layers against Transformers' own code on the same weights."""

import copy
import gc
import pickle
import weakref
from itertools import pairwise

import pytest
import torch
import transformers

import mixedq
from mixedq.backends.samples import random_weight
from mixedq.layers import QuantizedLinear
from mixedq.recipe import parse_scheme
from tests.exported import relative_error

SIZES = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 48},
    "Mistral": {"sliding_window": None},
    "Mixtral": {"num_local_experts": 5},
    "Qwen2": {},
    "Qwen3": {"head_dim": 32},
    "Qwen3Moe": {"head_dim": 32, "num_experts": 20, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "Granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.05},
    "GraniteMoe": {"residual_multiplier": 0.3, "attention_multiplier": 0.05, "num_local_experts": 4},
}
IDS = torch.randint(200, (1, 150), generator=torch.Generator().manual_seed(0))


def build(family="Qwen2", dtype=torch.float32, **fields):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += torch.randn_like(parameter) / 4
    return mixedq.quantize(model.to(dtype), "W8A16")


@torch.no_grad()
def decode(model, stop, start=5, cache=None):
    """The logits from `start` on, a token at a time."""
    cache = cache or model(IDS[:, :start]).cache
    return torch.cat([model(IDS[:, [at]], cache=cache).logits for at in range(start, stop)], 1), cache


def whole(model, stop, start=5):
    """With gradients on, the model's own code runs."""
    return model(IDS[:, :stop]).logits[:, start:].detach()


@pytest.fixture
def linear_calls(monkeypatch):
    """The token counts of the calls that reach a quantized layer from Python."""
    calls, project = [], QuantizedLinear.project
    monkeypatch.setattr(QuantizedLinear, "project", lambda self, x: calls.append(x.shape[1]) or project(self, x))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_equal_one_pass_over_the_text(family, linear_calls):
    model = build(family)
    _, cache = decode(model, 6)
    linear_calls.clear()
    got, _ = decode(model, 150, 6, cache)  # past the cache's first reserve
    assert not linear_calls
    assert relative_error(got, whole(model, 150, 6)) < 2e-5


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_sixteen_bit_models(dtype, limit, linear_calls):
    model = build(dtype=dtype)
    got, _ = decode(model, 20, 1)
    with torch.no_grad():
        prompt = model(IDS[:, :90]).logits
    assert linear_calls == [1] * 7 + [90] * 7  # each kind of attention was compared once with the model's own code
    assert relative_error(got, whole(model.float(), 20, 1)) < limit
    assert relative_error(prompt, whole(model, 90, 0)) < limit


def both_ways(model, linear_calls, run):
    """The results of the compiled layers and of the model's own, and whether the first never left compiled code."""
    with torch.no_grad():
        run(model)
        linear_calls.clear()
        got, stayed = run(model), not linear_calls
    return got, run(model).detach(), stayed


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 64), (3, 7), (2, 65), (1, 1200), (5, 150)])
def test_prompts_and_batches(family, batch, tokens, linear_calls):
    ids = torch.randint(200, (batch, tokens), generator=torch.Generator().manual_seed(0))
    got, want, stayed = both_ways(build(family), linear_calls, lambda model: model(ids, use_cache=False).logits)
    assert stayed and relative_error(got, want) < 2e-5


@pytest.mark.parametrize(("hidden", "compiled"), [(slice(70), True), (slice(3), True), (slice(20, 30), False)])
def test_a_padded_batch_in_pieces(hidden, compiled, linear_calls):
    ids, mask = IDS // torch.tensor([[1], [2], [3]]), torch.ones(3, 150).long()
    mask[1, hidden] = 0
    positions = (mask.cumsum(1) - 1).clamp_min(0)

    def run(model):
        cache, logits = None, []
        for start, stop in pairwise([0, 80, 81, 84, 149, 150]):
            out = model(ids[:, start:stop], mask[:, :stop], positions[:, start:stop], cache)
            cache, logits = out.cache, [*logits, out.logits]
        return torch.cat(logits, 1)

    got, want, stayed = both_ways(build(), linear_calls, run)
    assert stayed == compiled and relative_error(got, want) < 2e-5


@pytest.mark.parametrize("options", [{"is_causal": False}, {"attention_mask": torch.ones(1, 1, 40, 40).bool()}])
def test_attention_that_looks_ahead_keeps_the_models_own_code(options, linear_calls):
    model = build()
    decode(model, 41, 40)
    got, want, _ = both_ways(model, linear_calls, lambda model: model(IDS[:, :40], **options).logits)
    assert relative_error(got, want) < 2e-5 < relative_error(got, whole(model, 40, 0))


def test_beams_give_the_models_own_text(monkeypatch):
    options = {"num_beams": 3, "max_new_tokens": 8, "do_sample": False}
    got = build().generate(IDS[:, :20], **options)
    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", "decoder")
    assert torch.equal(got, build().generate(IDS[:, :20], **options))


def test_recorded_outputs_are_whole_and_cost_nothing_later(linear_calls):
    model = build("Mixtral")
    got, want, stayed = both_ways(
        model, linear_calls, lambda model: torch.stack(model(IDS, output_hidden_states=True).hidden_states)
    )
    assert stayed and relative_error(got, want) < 2e-5
    with torch.no_grad():
        assert len(model(IDS, output_router_logits=True).router_logits) == 2


def test_siblings_with_their_own_input_order_do_not_share_it(linear_calls):
    model, scheme = build(), parse_scheme("W8A16").with_transform(permutation=True)
    for seed, role in enumerate(("gate_proj", "up_proj")):
        setattr(model.model.layers[1].mlp, role, QuantizedLinear.of(random_weight(scheme, 192, 128, seed=seed)))
    got, want, stayed = both_ways(model, linear_calls, lambda model: model(IDS).logits)
    assert stayed and relative_error(got, want) < 2e-5


def test_copied_and_cropped_caches_do_not_disturb_each_other():
    model = build()
    _, cache = decode(model, 8)
    branch = copy.copy(cache)
    branch.layers = [copy.copy(layer) for layer in cache.layers]
    decode(model, 10, 8, cache)
    decode(model, 40, 38, branch)
    deep = copy.deepcopy(cache)
    deep.crop(-3)
    assert relative_error(decode(model, 12, 7, deep)[0], whole(model, 12, 7)) < 2e-5
    assert relative_error(decode(model, 12, 10, cache)[0], whole(model, 12, 10)) < 2e-5


def test_a_saved_cache_holds_only_its_own_values():
    model = build()
    decode(model, 150, 149)  # leaves used memory behind
    _, cache = decode(model, 8)
    saved = pickle.dumps(cache)
    assert b"mixedq" not in saved
    keys = pickle.loads(saved).layers[0].keys
    assert keys.new_empty(0).set_(keys.untyped_storage()).count_nonzero() == keys.count_nonzero()


transformers.AttentionInterface.register("queries only", lambda module, query, *_, **__: (query.transpose(1, 2), None))
CHANGES = {
    "hook": lambda layer: layer.mlp.up_proj.register_forward_hook(lambda module, inputs, output: output * 2),
    "norm's data": lambda layer: setattr(layer.input_layernorm.weight, "data", torch.randn(128)),
    "bias's data": lambda layer: setattr(layer.self_attn.v_proj.bias, "data", torch.randn(64)),
    "16-bit bias": lambda layer: setattr(layer.self_attn.v_proj, "bias", torch.randn(64).half()),
    "float projection": lambda layer: setattr(layer.self_attn, "o_proj", torch.nn.Linear(128, 128)),
    "other MLP": lambda layer: setattr(layer, "mlp", torch.nn.Linear(128, 128)),
    "other activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "own forward": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "attribute": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "attention function": lambda layer: setattr(layer.self_attn.config, "_attn_implementation", "queries only"),
    "epsilon": lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 1.0),
    "new weights": lambda layer: layer.mlp.up_proj.load_state_dict(layer.mlp.gate_proj.state_dict()),
    "quantized again": lambda layer: mixedq.quantize(layer, "W4A16"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_a_step_are_honoured(change):
    model = build()
    decode(model, 7)
    CHANGES[change](model.model.layers[1])
    assert relative_error(decode(model, 9)[0], whole(model, 9)) < 2e-5


def test_a_patched_class_is_called(monkeypatch):
    model = build()
    decode(model, 7)
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x.tanh())
    assert relative_error(decode(model, 9)[0], whole(model, 9)) < 2e-5


@pytest.mark.parametrize(
    "sizes",
    [
        {"mlp.gate_proj": (128, 4096)},
        {"self_attn.v_proj": (128, 48)},
        {"self_attn.q_proj": (128, 96), "self_attn.o_proj": (96, 128)},
    ],
)
def test_sizes_that_disagree_get_the_models_own_error(sizes):
    model = build()
    for name, shape in sizes.items():
        model.model.layers[1].set_submodule(name, mixedq.quantize(torch.nn.Linear(*shape), "W8A16"))
    with torch.no_grad(), pytest.raises(RuntimeError):
        model(IDS[:, :20])


def test_a_prompt_leaves_a_contiguous_cache():
    with torch.no_grad():
        assert build()(IDS).cache.layers[1].keys.is_contiguous()


def test_a_sliding_window_keeps_the_models_own_code():
    model = build("Mistral", sliding_window=4)
    assert relative_error(decode(model, 12)[0], whole(model, 12)) < 2e-5


def test_a_layer_that_computes_something_else_is_left_alone(monkeypatch):
    monkeypatch.setattr(transformers.models.qwen2.modeling_qwen2, "rotate_half", lambda x: x.flip(-1))
    model = build()
    assert relative_error(decode(model, 12)[0], whole(model, 12)) < 2e-5


def test_copies_use_their_own_weights_and_deleted_models_go_at_once():
    model = build()
    want, _ = decode(model, 9)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    layer = weakref.ref(model.model.layers[0])
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()
    for other in copies:
        assert torch.equal(decode(other, 9)[0], want)
