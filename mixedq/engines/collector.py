"""Importing torch, Transformers and Numba and building a model make many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 10**6  # between collections. At Python's default, it walks the growing heap again and again


@contextmanager
def rare_collections() -> Iterator[None]:
    """The collector stays on, since loading may take minutes while other threads make garbage."""
    young, *older = gc.get_threshold()
    if not 0 < young < _NEW_OBJECTS:  # it is off, or an outer call or another thread will put it back
        yield
        return
    gc.set_threshold(_NEW_OBJECTS, *older)
    try:
        yield
    finally:
        # This makes the new objects old without two walks over them. It would also thaw any that a program froze.
        if gc.get_count()[0] > _NEW_OBJECTS // 20 and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(young, *older)
