"""Putting a checkpoint's float tensors into a module that has no loader of its own."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mixedq.errors import MixedQError
from mixedq.loader import Loader, Rename, misfit, misfits, renamed


class Floats:
    """Finds the stored tensors behind each of a model's, outside the `claimed` layers."""

    def __init__(self, model: nn.Module, loader: Loader, claimed: Iterable[str], rename: Rename) -> None:
        self.model, self.loader = model, loader
        state, taken = model.state_dict(keep_vars=True), set(map(model.get_submodule, claimed))
        self.state = {k: t for k, t in state.items() if model.get_submodule(k.rpartition(".")[0]) not in taken}
        old_names = renamed(loader.checkpoint.infos, rename)
        self.sources = {key: [old_names[key]] if key in old_names else self._find(key) for key in self.state}
        for name, buffer in model.named_buffers():
            if buffer.is_meta and name not in state:
                raise MixedQError(
                    f"The buffer {name} is on the meta device, and no checkpoint holds it. Build the model with "
                    "only its parameters there, as accelerate.init_empty_weights does."
                )

    def assign(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The model is changed only once all of them have come, and fit."""
        types = {source: self.state[key].dtype for key, sources in self.sources.items() for source in sources}
        arrived = {name: tensor.to(self.loader.device, types.get(name)) for name, tensor in tensors}
        ties = defaultdict(list)
        for key, tensor in self.state.items():
            ties[id(tensor)].append(key)
        values, missing = {}, []
        for keys in ties.values():
            whole = (found for key in keys if (found := self.sources[key]) and arrived.keys() >= set(found))
            if parts := [arrived[source] for source in next(whole, ())]:
                values[tuple(keys)] = torch.cat(parts) if parts[1:] else parts[0]
            else:
                missing.append(keys[0])
        spare = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        surplus = [name for name in arrived.keys() - types if not any(re.search(pattern, name) for pattern in spare)]
        shapes = [(keys[0], value.shape, self.state[keys[0]].shape) for keys, value in values.items()]
        if problems := misfits(missing, surplus, shapes):
            raise misfit(self.loader.checkpoint, *problems)
        for names, value in values.items():
            held = nn.Parameter(value, False) if isinstance(self.state[names[0]], nn.Parameter) else value
            for owner, _, part in (name.rpartition(".") for name in names):
                setattr(self.model.get_submodule(owner), part, held)

    def _find(self, key: str) -> list[str]:
        if key in self.loader.checkpoint.infos:
            return [key]
        layer, _, part = key.rpartition(".")
        shards = self.loader.config.names.shards(layer, getattr(self.model, "packed_modules_mapping", None)).values()
        return [f"{shard}.{part}" for shard in shards] if all(shards) else []
