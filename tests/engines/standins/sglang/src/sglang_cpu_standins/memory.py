"""SGLang's LoRA asks for pinned memory, which a machine without an accelerator does not have."""

from functools import partial


def unpin() -> None:
    import torch

    def without_pinning(create, *arguments, pin_memory=False, **options):
        return create(*arguments, **options)

    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros"):
        setattr(torch, name, partial(without_pinning, getattr(torch, name)))
