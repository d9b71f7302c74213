"""Whether the current request is in a step that runs on float activations."""

from contextvars import ContextVar

_FLOATING: ContextVar[object] = ContextVar("mixedq_float_step")


class _Step:
    # torch.compile cannot trace `ContextVar.get`, but it reads a property written in C and guards on the result:
    # each mode gets its own graph. The property passes `self`, which `get` takes as its default.
    floating = property(_FLOATING.get)


STEP = _Step()


def set_float_step(floating: bool) -> bool:
    """Set the mode for this thread or task alone, and return the one before."""
    before = STEP.floating is True
    _FLOATING.set(True if floating else STEP)
    return before
