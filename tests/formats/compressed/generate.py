"""Writes this folder's files with the compressed-tensors library (0.20.1), which also computes the outputs.

It is not run by the tests. Each layer is a config group of its own.
"""

import json
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import save_file


def numbers(kind, bits, strategy, **fields):
    return {"type": kind, "num_bits": bits, "strategy": strategy, **fields}


def mx(bits, **fields):
    return numbers("float", bits, "group", group_size=32, scale_dtype=torch.uint8, **fields)


INT8, INT4 = numbers("int", 8, "channel"), numbers("int", 4, "group", group_size=32)
TOKEN = numbers("int", 8, "token", dynamic=True)
LAYERS = {  # outputs, inputs, weights, input activations
    "static": (16, 64, numbers("int", 8, "tensor"), numbers("int", 8, "tensor")),
    "static_asymmetric": (16, 64, INT8, numbers("int", 8, "tensor", symmetric=False)),
    "token_asymmetric": (16, 64, INT8, TOKEN | {"symmetric": False}),
    "w8a16_asymmetric": (18, 64, numbers("int", 8, "group", group_size=32, symmetric=False), None),
    "w4a16_odd": (11, 61, numbers("int", 4, "channel", symmetric=False), None),
    "w4a8": (16, 64, INT4, TOKEN),
    "w4a4": (16, 64, INT4, numbers("int", 4, "group", group_size=32, dynamic=True)),
    "fp8_weights": (16, 64, numbers("float", 8, "channel"), None),
    "mxfp4_weights": (16, 64, mx(4), None),
    "mxfp4": (16, 64, mx(4), mx(4, dynamic=True)),
    "mxfp8": (16, 64, mx(8), mx(8, dynamic=True)),
    "sylvester": (32, 64, INT4, TOKEN),
    "random": (32, 64, INT8, TOKEN),
    "random_too": (64, 32, INT8, None),
    "shuffled": (32, 64, INT8, None),
    "matrix": (16, 64, INT8, None),
    "unquantized": (32, 64, None, None),
}


def around(*targets, **fields):
    steps = [("input", False), ("weight_input", True), ("weight_output", False), ("output", True)]
    steps = steps[:2] if fields["type"] == "random-matrix" else steps
    return {"apply": [{"targets": list(targets), "location": at, "inverse": flag} for at, flag in steps], **fields}


ROTATIONS = {
    "a": around("sylvester", "unquantized", type="hadamard", head_dim=16),
    "b": around("re:random.*", type="random-hadamard"),
    "c": around("shuffled", type="hadamard", head_dim=32, randomize=True),
    "d": around("matrix", type="random-matrix", head_dim=4),
}


def calibrate(layer, part, values, args):
    if args.strategy == "group":
        values = values.unflatten(1, (-1, args.group_size))
    else:
        values = values[:, None] if args.strategy == "channel" else values.reshape(1, -1)
    scale, zero = calculate_qparams(values.amin(-1), values.amax(-1), args)
    getattr(layer, f"{part}_scale").copy_(scale)
    if hasattr(layer, f"{part}_zero_point"):
        getattr(layer, f"{part}_zero_point").copy_(zero)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(k, n) for name, (n, k, *_) in LAYERS.items()})
    apply_transform_config(model, TransformConfig(config_groups=ROTATIONS))
    groups = {
        name: {"targets": [name], "weights": weights, "input_activations": inputs}
        for name, (_, _, weights, inputs) in LAYERS.items()
        if weights
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, quantization_status="frozen"))
    expected = {}
    for name, layer in model.items():
        x = torch.randn(1, 4, layer.in_features) + 0.5
        if scheme := getattr(layer, "quantization_scheme", None):
            calibrate(layer, "weight", layer.weight, scheme.weights)
            if scheme.input_activations and not scheme.input_activations.dynamic:
                calibrate(layer, "input", x, scheme.input_activations)
        expected |= {f"{name}.input": x[0], f"{name}.output": layer(x)[0].contiguous()}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = Path(__file__).parent
    (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    tied = {}  # like Transformers, keep only the first name of a shared tensor
    for name, tensor in model.state_dict().items():
        tied.setdefault(tensor.data_ptr(), (name, tensor.contiguous()))
    save_file(dict(tied.values()), folder / "model.safetensors")
    save_file(expected, folder / "outputs.safetensors")


if __name__ == "__main__":
    main()
