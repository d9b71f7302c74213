"""What both engines' linear methods do."""

from typing import Any

from torch import Tensor

from mixedq.engines.serving.session import Session, multiply
from mixedq.layouts import LinearLayout


class LinearMethod:
    """An engine adds its base class and `create_weights`."""

    def __init__(self, session: Session, name: str, layout: LinearLayout) -> None:
        self.session, self.name, self.layout = session, name, layout

    def process_weights_after_loading(self, layer: Any) -> None:
        self.session.finish(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(layer, x, bias)
