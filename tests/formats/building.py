"""Small checkpoints, encoded here in plain Python and torch without any of mixedq's code."""

import json

import torch
from safetensors.torch import save_file

from mixedq import MixedQConfig

FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write(folder, tensors=None, **json_files):
    """Each keyword is a JSON file's stem."""
    folder.mkdir(parents=True, exist_ok=True)
    if tensors is not None:
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    for stem, content in json_files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def under(layer, **parts):
    return {f"{layer}.{part}": tensor for part, tensor in parts.items()}


def read(folder, layer="layer", expert=None):
    """A layer's canonical weight, after checking that its headers promise the same."""
    checkpoint = MixedQConfig.from_pretrained(folder).checkpoint
    parts, stored = checkpoint.layers[layer], checkpoint.stored(layer)
    tensors = dict(checkpoint.read(parts.values()))
    weight = checkpoint.decode(layer, {part: tensors[name] for part, name in parts.items()}, expert, stored.transposed)
    assert (stored.scheme.name, sorted(stored.shape)) == (weight.scheme.name, sorted(weight.shape))
    return weight


def one_layer(folder, description, **parts):
    """The weight of a checkpoint that has one layer, and its description in config.json."""
    return read(write(folder, under("layer", **parts), config={"quantization_config": description}))


def modelslim_layer(folder, kind, description=(), **parts):
    tensors = under("layer", **parts)
    description = {"version": "1.0.0", **dict.fromkeys(tensors, kind), **dict(description)}
    return read(write(folder, tensors, quant_model_description={k: v for k, v in description.items() if v}))


def integers(low, high, *shape):
    return torch.randint(low, high + 1, shape)


def scales(*shape):
    return torch.rand(shape) + 0.5


def fp8(*shape):
    return (torch.randn(shape) * 50).to(FP8)


def pack(fields, bits, dtype, dim=-1):
    """Consecutive fields in one word, the first in the lowest bits."""
    count = dtype.itemsize * 8 // bits
    fields = (fields.long() % 2**bits).movedim(dim, -1).unflatten(-1, (-1, count))
    return (fields << (bits * torch.arange(count))).sum(-1).to(dtype).movedim(-1, dim)


def spread(grid, rows, columns, shape):
    """Block scales, one for each weight."""
    n, k = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return grid.float()[n // rows, k // columns]


def assert_means(weight, scheme, matrix):
    assert weight.scheme.name == scheme
    torch.testing.assert_close(weight.to_float()[0], matrix.float(), rtol=1e-5, atol=1e-5)
