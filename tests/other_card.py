"""Have Hopper run the PTX that Triton emits for an older card, with that card's launch configurations."""

import contextlib
import os
from unittest import mock

import torch
from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend

from fla.runtime import card as cards

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def install(capability):
    """Returns the function that undoes it. Triton's override alone would still emit Hopper's PTX."""
    assert not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0), "--card needs Hopper"
    make_ptx, card_of, stack = CUDABackend.make_ptx, cards.card_of, contextlib.ExitStack()
    other = {"capability": capability, "shared_memory": SHARED_KIB[capability] * cards.KIB}
    folder = os.path.join(knobs.cache.dir, f"ptx-of-sm{capability}")
    for patch in (
        mock.patch.dict(os.environ, TRITON_OVERRIDE_ARCH=f"sm{capability}", TRITON_CACHE_DIR=folder),
        mock.patch.object(CUDABackend, "make_ptx", lambda *args: make_ptx(*args[:-1], capability)),
        mock.patch.object(cards, "card_of", lambda device: card_of(device)._replace(**other)),
    ):
        stack.enter_context(patch)
    return stack.close
