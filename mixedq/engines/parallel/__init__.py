"""Tensor parallelism for any module tree, outside the serving engines. This file has the ranks."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from mixedq.backends import best_device
from mixedq.errors import MixedQError
from mixedq.layers.parallel import Style

Plan = Mapping[str, Style | str | None]


@dataclass(frozen=True)
class Parallelism:
    """The ranks that share a model, and the caller's plan if the model's own is not to be used."""

    group: dist.ProcessGroup | None = None
    plan: Plan | None = None
    rank: int = field(init=False)
    ranks: int = field(init=False)

    def __post_init__(self) -> None:
        if not dist.is_initialized():
            raise MixedQError("There are no ranks to split over. Call torch.distributed.init_process_group first.")
        vars(self).update(rank=dist.get_rank(self.group), ranks=dist.get_world_size(self.group))


@contextmanager
def launched_ranks(device: str | None = None) -> Iterator[tuple[int, bool, str | None]]:
    """Join the ranks that torchrun started, if any. Yield this rank, whether there are others, and its device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or not dist.is_torchelastic_launched():
        yield 0, False, device
        return
    kind = torch.device(device or best_device()).type
    if kind != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(kind))
    try:
        seed = torch.randint(2**62, ()).to(kind)
        dist.broadcast(seed, 0)
        torch.manual_seed(int(seed))  # all ranks must sample the same tokens
        yield dist.get_rank(), True, kind
    finally:
        dist.destroy_process_group()
