"""`mixedq.load` and `mixedq.quantize` on Transformers' kinds of model."""

import gc
import pickle
from copy import deepcopy

import pytest
import torch
import transformers as hf
from torch import nn

import mixedq
from mixedq.layers import QuantizedEmbedding
from tests.diffusion.tiny import SHAPE, held_bytes, language_model, load, quantized_names
from tests.exported import relative_error

IDS = torch.arange(3, 12)[None]
TEXT = {"input_ids": IDS}
TRANSLATION = TEXT | {"decoder_input_ids": IDS}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
PIXELS = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
PICTURED = {"input_ids": torch.tensor([[3, 95, 95, 95, 95, 4, 5]]), "pixel_values": PIXELS}
SEQ2SEQ = {
    "vocab_size": 96, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": 0,
}  # fmt: skip
T5 = {"vocab_size": 96, "d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MLA = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
MLA |= {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}


def causal(kind, **fields):
    return lambda: language_model(kind, **fields), TEXT


MODELS = {
    "llama": causal("llama"),
    "tied": causal("qwen2", tie_word_embeddings=True),
    "gpt2": causal("gpt2"),
    "gemma3": causal("gemma3_text"),
    "falcon": (lambda: hf.FalconForCausalLM(hf.FalconConfig(vocab_size=96, **SMALL)), TEXT),
    "mamba": (lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1)), TEXT),
    "mixtral": causal("mixtral", num_local_experts=4),
    "qwen3_moe": causal("qwen3_moe", num_experts=4, **EXPERTS),
    "granitemoe": causal("granitemoe", num_local_experts=4),
    "gpt_oss": causal("gpt_oss", num_local_experts=4),
    "deepseek_v3": causal("deepseek_v3", **EXPERTS, **MLA),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=96, **SMALL)), TEXT),
    "classifier": (lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(vocab_size=96, **SMALL)), TEXT),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=9)), {"pixel_values": PIXELS}),
    "t5": (lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)), TRANSLATION),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), TRANSLATION),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=8, max_source_positions=12)
        ),
        {"input_features": PIXELS.view(1, 8, 24), "decoder_input_ids": IDS},
    ),
    "siglip": (lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**VISION)), {"pixel_values": PIXELS}),
    "llava": (
        lambda: hf.LlavaForConditionalGeneration(
            hf.LlavaConfig(
                vision_config=hf.CLIPVisionConfig(**VISION), text_config=hf.LlamaConfig(**SHAPE), image_token_index=95
            )
        ),
        PICTURED,
    ),
}


def built(name):
    torch.manual_seed(0)
    return MODELS[name][0]().eval().requires_grad_(False)


def output(model, name):
    return model(**MODELS[name][1])[0]


@pytest.mark.parametrize("name", MODELS)
def test_loading_by_a_recipe_equals_quantizing(tmp_path, name):
    model = built(name)
    model.save_pretrained(tmp_path)
    exact = output(model, name)
    assert torch.equal(output(load(tmp_path), name), exact)
    loaded, before = load(tmp_path, "W8A16"), held_bytes(model)
    assert mixedq.quantize(model, "W8A16") is model and type(loaded) is type(model)
    assert quantized_names(loaded) == quantized_names(model) != set()
    assert held_bytes(loaded) == held_bytes(model) < before
    assert torch.equal(output(loaded, name), output(model, name))
    assert 0 < relative_error(output(loaded, name), exact) < 0.03


@pytest.mark.parametrize("name", ["tied", "gpt2", "mixtral", "granitemoe", "bert", "t5", "llava"])
def test_saving_and_loading_again(tmp_path, name):
    mixedq.quantize(built(name), "W8A16").save_pretrained(tmp_path)
    model = mixedq.quantize(built(name), "W8A16")
    assert torch.equal(output(load(tmp_path), name), output(model, name))


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("tied", "lm_head=W8A16"), ("tied", "embed_tokens=W8A16"), ("tied", "embed_tokens=W8A16,lm_head=W8A16"),
        ("llama", "lm_head=W8A16"), ("gpt2", "wte=W8A16,lm_head=W8A16"), ("gemma3", "embed_tokens=W8A16"),
        ("bert", "word_embeddings=W8A16"), ("bert", "lm_head=W8A16"), ("t5", "lm_head=W8A16"),
        ("t5", "shared=W8A16"), ("bart", "shared=W8A16"), ("whisper", "lm_head=W8A16"), ("llava", "embed_tokens=W8A16"),
    ],
)  # fmt: skip
def test_named_heads_and_embeddings(tmp_path, name, recipe):
    model = built(name)
    model.save_pretrained(tmp_path)
    exact, loaded = output(model, name), load(tmp_path, recipe)
    mixedq.quantize(model, recipe)
    assert 0 < relative_error(output(loaded, name), exact) < 0.03
    assert torch.equal(output(loaded, name), output(model, name))
    assert not mixedq.report(loaded).notes


def test_a_table_that_several_embeddings_share_is_held_once():
    model = built("t5")
    before = held_bytes(model.encoder)
    mixedq.quantize(model, "shared=W8A16")
    assert isinstance(model.encoder.embed_tokens, QuantizedEmbedding) and held_bytes(model.encoder) < before
    assert model.encoder.embed_tokens.codes is model.decoder.embed_tokens.codes


@pytest.mark.parametrize("name", ["tied", "qwen3_moe", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_generating_in_16_bits(tmp_path, name, dtype):
    (model := built(name)).save_pretrained(tmp_path)
    loaded = mixedq.load(tmp_path, "W8A16", "cpu", dtype)
    assert loaded.dtype == dtype and relative_error(output(loaded, name), output(model, name)) < 0.03
    tokens = loaded.generate(IDS, min_new_tokens=3, max_new_tokens=3, decoder_start_token_id=0)
    assert tokens.shape[1] == 3 + (1 if name == "t5" else IDS.shape[1])


def test_copies_casts_and_state(tmp_path):
    model = mixedq.quantize(built("qwen3_moe"), "W8A8,embed_tokens=W8A16")
    want, state = output(model, "qwen3_moe"), model.state_dict()
    other = mixedq.quantize(
        language_model("qwen3_moe", num_experts=4, initializer_range=0.5, **EXPERTS), "W8A8,embed_tokens=W8A16"
    )
    other.load_state_dict(state)
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model)), other):
        assert torch.equal(output(copy, "qwen3_moe"), want)
    cast = model.bfloat16().state_dict()
    assert all(torch.equal(cast[name], state[name]) for name in state if name.endswith(("codes", "scales")))
    assert output(model, "qwen3_moe").dtype == torch.bfloat16


def test_compiling_a_model_that_reads_a_weights_type():
    block, x = mixedq.quantize(built("t5"), "W8A8").encoder.block[0].layer[1], torch.randn(1, 3, 64)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_a_copy_saves_itself(tmp_path):
    copy = deepcopy(mixedq.quantize(built("llama"), "W8A16"))
    copy.model.norm.weight.mul_(2)
    copy.save_pretrained(tmp_path)
    assert torch.equal(output(load(tmp_path), "llama"), output(copy, "llama"))


def test_torchs_own_transformer_layer():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(2, 5, 64)
    quantized = mixedq.quantize(deepcopy(layer), "W4A4")
    with mixedq.StepSchedule().step(0, 1):
        floating = quantized(x)
    assert 0 < relative_error(floating, layer(x)) < relative_error(quantized(x), layer(x)) < 0.1


def test_a_lone_layer_keeps_its_hooks_and_identity():
    layer, seen = nn.Linear(64, 8), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    assert mixedq.quantize(layer, "W8A8") is layer and mixedq.report(layer).layers[0].scheme == "W8A8_DYNAMIC"
    layer(torch.ones(64))
    assert seen == [1]


@pytest.mark.parametrize(("recipe", "message"), [("W8A8,up_prj=FLOAT", "matches no layer"), ("W8A8", "NaN")])
def test_an_error_leaves_the_model_as_it_was(recipe, message):
    model = built("llama")
    model.model.layers[0].mlp.down_proj.weight[0, 0] = torch.nan
    with pytest.raises(mixedq.MixedQError, match=message):
        mixedq.quantize(model, recipe)
    assert not quantized_names(model)


@pytest.mark.parametrize("index", [-1, 4])
def test_an_id_outside_the_table_raises(index):
    table = mixedq.quantize(nn.ModuleDict({"table": nn.Embedding(4, 64)}), "table=W8A16").table
    assert isinstance(table, QuantizedEmbedding)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        table(torch.tensor([index]))


def test_loading_leaves_the_collector_as_it_was(tmp_path):
    language_model().save_pretrained(tmp_path)
    before, during = gc.get_threshold(), set()
    load(tmp_path, progress=lambda *_: during.add((gc.isenabled(), gc.get_threshold() > before)))
    with pytest.raises(mixedq.RecipeError):
        load(tmp_path, "W8A9")
    assert during == {(True, True)} and gc.get_threshold() == before
