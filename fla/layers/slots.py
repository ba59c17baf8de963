"""The cache as the steps of `generate` keep it, with a slot for each sequence.

The kernels find a layer's tensors through a table of their addresses. So a CUDA graph holds none of this memory, and
serves any prompt, any length and any choice of the slots.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from fla.layers.cache import State
from fla.modules.inputs import PERIOD

SPARE_KEYS = 256  # The keys grow by a quarter, and at least by this many.
ENTRIES = 5  # In a layer's row of the table


class Step(NamedTuple):
    """A step's input. Each is int64 `[rows]`."""

    tokens: Tensor
    slots: Tensor  # Negative for a row that has left the batch, or only fills it
    steps: Tensor  # The steps before this one, the same in all rows
    lengths: Tensor  # The real tokens before this one


class States:
    """A recurrent layer's slots. They take over the state's tensors, and are updated in place.

    `fla.modules.kernels.mixer_step` says how the convolutions' inputs lie in a ring, and what the notes are.
    """

    def __init__(self, state: State) -> None:
        state = state._replace(recurrent=state.recurrent.float())
        self.state = state.map(
            lambda x: (
                x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
            )
        )
        slots, heads, V, K = state.recurrent.shape
        self.notes = self.state.recurrent.new_empty(slots, heads, PERIOD, 2 * K + V)
        self.dtype = self.state.tensors()[-1].dtype

    def entries(self) -> list[int]:
        return [x.data_ptr() for x in (self.state.recurrent, self.notes, *self.state.convolutions)]

    def settle(self, counts: Tensor) -> State:
        """The plain state, after each slot has taken its count of steps. No step may follow."""
        (recurrent, histories), (V, K) = self.state, self.state.recurrent.shape[2:]
        for index, note in enumerate(self.notes.unbind(2)):
            is_noted = ((index <= (counts - 1) % PERIOD) & (counts > 0))[:, None, None]
            g, key, error = note.where(is_noted, 0).split([K, K, V], 2)
            recurrent.mul_(g.exp()[:, :, None]).addcmul_(error[..., None], key[:, :, None])
        for history in histories:
            columns = torch.arange(history.shape[2], device=counts.device) + counts[:, None, None]
            history.copy_(history.take_along_dim(columns % history.shape[2], 2))
        return self.state


class Keys:
    """A softmax layer's slots `[N, heads, capacity, d]`. A row's padding comes first, and each step fills a column."""

    def __init__(self, keys: Tensor, values: Tensor, real: Tensor | None) -> None:
        """`real` `[N, L]` is needed only where padding follows a real token."""
        self.start, self.dtype = keys.shape[2], keys.dtype
        if real is not None:
            order = real[:, None, real.shape[1] - self.start :, None].byte().argsort(dim=2, stable=True)
            keys, values = keys.take_along_dim(order, 2), values.take_along_dim(order, 2)
        self.keys, self.values = keys, values.to(self.dtype)
        self.make_room(0)

    def make_room(self, step: int) -> bool:
        """Whether the tensors had to move. Their last column stays free, for `Slots.update`."""
        if (capacity := self.keys.shape[2]) > self.start + step + 1:
            return False
        padding = 0, 0, 0, max(SPARE_KEYS, capacity // 4)
        with torch.inference_mode(False), torch.no_grad():  # A capture writes them outside that mode.
            self.keys, self.values = (F.pad(x, padding).contiguous() for x in (self.keys, self.values))
        return True

    def entries(self) -> list[int]:
        return [self.keys.data_ptr(), self.values.data_ptr(), self.keys.shape[2], self.start]

    def added(self, steps: int) -> tuple[Tensor, Tensor]:
        return self.keys.narrow(2, self.start, steps), self.values.narrow(2, self.start, steps)


class Slots(Cache):
    """What a model gets as its cache in a step. Our layers see that, and take their step's path."""

    layers: list[Any]

    def __init__(self, layers: list[Any], table: Tensor, step: Step) -> None:
        super().__init__(layers=layers)
        self.table, self.step = table, step
        self.rotary_tables: dict[tuple, tuple[Tensor, Tensor]] = {}  # For the layers to share

    def place_of(self, layer_idx: int) -> tuple[torch.dtype, Tensor, Tensor, Tensor]:
        """What a layer's kernel needs to find its slots."""
        return self.layers[layer_idx].dtype, self.table[layer_idx], self.step.slots, self.step.steps

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """For a softmax layer that is not ours, such as latent attention. Its graph holds the tensors' addresses."""
        layer, slots = self.layers[layer_idx], self.step.slots
        columns = (layer.start + self.step.steps).where(slots >= 0, -1)
        for stored, new in ((layer.keys, key_states), (layer.values, value_states)):
            stored[slots, :, columns] = new[:, :, 0].to(stored.dtype)
        return layer.keys[slots].to(key_states.dtype), layer.values[slots].to(value_states.dtype)

    def visible(self, layer_idx: int) -> Tensor:
        """Which of the keys that `update` gives may be read, `[rows, 1, 1, capacity]`."""
        layer = self.layers[layer_idx]
        ages = layer.start + self.step.steps[:, None] - torch.arange(layer.keys.shape[2], device=self.table.device)
        return ((ages >= 0) & (ages <= self.step.lengths[:, None]))[:, None, None]
