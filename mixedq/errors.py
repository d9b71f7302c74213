"""The errors that mixedq raises on purpose."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file or a model cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class MixedQError(Exception):
    """Bad input or usage. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class CheckpointError(MixedQError):
    """A checkpoint is damaged, inconsistent or of a kind that mixedq does not read."""


class ForeignFormatError(CheckpointError):
    """A checkpoint is quantized by a method that is not mixedq's to read."""


class RecipeError(MixedQError):
    """A recipe is mistyped or does not fit the model."""
