"""Tiny random models, with Transformers' logits on the same weights as the expected values."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 250  # the engines pad it
IDS = [7, 19, 200, 3, 88, 141, 64, 9, 230, 51, 12, 177]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,  # two ranks cut its second group of 64
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # replicated on two ranks
    "max_position_embeddings": 128,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_layer_freq": 1,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 2.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
PROJECTIONS = r"layers\.\d+\..*(_proj|_with_mqa)|blocks\.\d+\.(attn|mlp)\.\w+"


@dataclass
class Tiny:
    model: torch.nn.Module
    path: Path

    def logits(self, ids=IDS):
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([ids])).logits[0]

    def edit(self, change):
        """Let a function change the stored tensors in place."""
        tensors = {name: tensor.clone() for name, tensor in load_file(self.path / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, self.path / "model.safetensors", {"format": "pt"})
        return self

    def export(self, layers=PROJECTIONS):
        """Round some matrices to int8, and store them as ModelSlim's W8A16. The model takes the rounded ones."""

        def snap(tensors):
            for name in [name for name in tensors if re.search(rf"({layers})\.weight$", name)]:
                scale = tensors[name].abs().amax(1, keepdim=True) / 127
                quantized[name], quantized[f"{name}_scale"] = (tensors[name] / scale).round().to(torch.int8), scale
                tensors[name] = quantized[name] * scale

        quantized = {}
        self.edit(snap)
        self.model = type(self.model).from_pretrained(self.path, dtype=torch.float32)
        (self.path / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(quantized, "W8A16")))
        return self.edit(lambda tensors: tensors.update(quantized))

    def round(self, scheme, layers=PROJECTIONS):
        """Give the model, and not its files, the float weights that a weight-only recipe stands for."""
        from mixedq.backends import backend_for
        from mixedq.recipe import parse_scheme

        quantize = backend_for("cpu").quantize  # it breaks a rare tie in another way than torch does
        for name, parameter in list(self.model.named_parameters(remove_duplicate=False)):
            if re.search(rf"({layers})(\.weight)?$", name):
                matrices = parameter.data.reshape(-1, *parameter.shape[-2:])
                rounded = [quantize(matrix, parse_scheme(scheme)).to_float()[0] for matrix in matrices]
                owner, _, leaf = name.rpartition(".")
                weight = torch.nn.Parameter(torch.stack(rounded).reshape(parameter.shape))
                setattr(self.model.get_submodule(owner), leaf, weight)
        return self


def tiny(kind, path, seed=0, **fields):
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    return saved(transformers.AutoModelForCausalLM, config, path, seed)


def saved(auto_class, config, path, seed=0):
    torch.manual_seed(seed)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # or biases would be 0 and norms 1, loaded or not
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(path)
    return Tiny(model, path)
