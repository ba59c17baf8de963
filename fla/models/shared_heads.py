"""The config of the model types whose heads share the hidden size."""

from typing import Any

from fla.layers.delta import shared_heads
from fla.models.config import DeltaConfig
from fla.utils import check_choice


class SharedHeadsConfig(DeltaConfig):
    """A head has `hidden_size * expand_k / num_heads` keys and `hidden_size * expand_v / num_heads` values."""

    expand_k: float = 1.0
    head_dim: int | None = None  # type: ignore[assignment]

    def check_heads(self) -> None:
        size = shared_heads(self.hidden_size, self.expand_k, self.expand_v, self.num_heads)[1]
        if self.head_dim not in (None, size):
            raise ValueError(f"head_dim follows from expand_k in {self.model_type}: it is {size}, not {self.head_dim}")
        check_choice("num_v_heads", self.num_v_heads, [None, self.num_heads])

    def layer_options(self) -> dict[str, Any]:
        return {key: x for key, x in super().layer_options().items() if key not in ("head_dim", "num_v_heads")}
