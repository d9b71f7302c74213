"""Importing torch, Transformers and Numba and building a model make a million objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 200_000  # between collections. At Python's default, it walks the whole growing heap again and again


@contextmanager
def rare_collections() -> Iterator[None]:
    """The collector still runs, since loading may take minutes while other threads make garbage."""
    young, *older = gc.get_threshold()
    if not 0 < young < _NEW_OBJECTS:  # it is off, or an outer call or another thread will put it back
        yield
        return
    gc.set_threshold(_NEW_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
