"""Run a mixer on transformers' own cache, whose shapes stay as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from fla.layers import mixer
from fla.layers.cache import State
from fla.layers.mixer import Config, Layout, Tokens, Weights


def stored_state(memory: Any, widths: list[int], size: int) -> State:
    """It holds the states as [B, HV, K, V], and the last inputs of q, k and v together as [B, channels, any]."""
    recurrent, history = memory.recurrent_states[0], memory.conv_states[0]
    return State(recurrent.mT, F.pad(history, (size - history.shape[2], 0)).split(widths, 1))


def count_tokens(memory: Any, count: int) -> None:
    if hasattr(memory, "cumulative_length_linear"):  # Older releases count none here.
        memory.cumulative_length_linear += count


def store_state(memory: Any, state: State, steps: int) -> None:
    """The state after some more steps."""
    memory.conv_states[0].copy_(torch.cat(state.convolutions, 1))
    memory.update_recurrent_state(state.recurrent.mT)
    count_tokens(memory, steps)


def mix_cached(tokens: Tokens, config: Config, weights: Weights, cache: Cache, layer_idx: int) -> Tensor:
    """`mixer.mix` from the cache's state. A cache that may take the last tokens back gets the state after each."""
    length, width = tokens.q.shape[1], weights.convolutions[0].weight.shape[-1]
    steps = cache.get_recurrent_states_to_keep(layer_idx) if hasattr(cache, "get_recurrent_states_to_keep") else 0
    steps = min(steps, length - 1)
    memory, state, outputs, states = cache.layers[layer_idx], None, [], []
    if cache.has_previous_state(layer_idx, state_idx=0):  # The cache overwrites its tensors, which a backward may need.
        state = stored_state(memory, [y.shape[2] for y in tokens[:3]], width)  # type: ignore[union-attr]
        state = state.map(lambda x: x.clone(memory_format=torch.contiguous_format))
    for piece in zip(*(y.split([length - steps] + [1] * steps, 1) for y in tokens if y is not None), strict=True):
        o, state = mixer.mix(Tokens(*piece), config, weights, Layout(None, None, keep_state=True, inplace=False), state)
        outputs.append(o)
        states.append(state.recurrent.mT)
    skipped = 0 if getattr(memory, "record_past", False) else max(length - width, 0)
    last = torch.cat([y[:, skipped:] for y in (tokens.q, tokens.k, tokens.v)], 2)
    cache.update_conv_state(last.mT, layer_idx, conv_kernel_size=width)
    if skipped:
        count_tokens(memory, skipped)
    cache.update_recurrent_state(states if steps else states[0], layer_idx)  # type: ignore[arg-type]
    return torch.cat(outputs, 1) if steps else outputs[0]
