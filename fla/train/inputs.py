"""A batch as the model's arguments: all of its tokens or, with `context_parallel`, this process's share."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fla.data.batches import Batch
from fla.modules.loss import IGNORED
from fla.ops.cp import build_cp_context
from fla.runtime.tracing import mark_dynamic
from fla.train.config import TrainConfig
from fla.train.parallel import Processes


class ModelInputs:
    def __init__(self, config: TrainConfig, model_config: Any, processes: Processes) -> None:
        self._processes, self._compiled = processes, config.compile
        self._conv_size = model_config.conv_size if model_config.use_short_conv else 1
        if processes.team is not None and (length := config.seq_len // processes.team_size) < self._conv_size - 1:
            raise ValueError(
                f"context_parallel ({processes.team_size}) leaves a process {length} of seq_len's tokens, and "
                f"model.conv_size ({self._conv_size}) needs {self._conv_size - 1}"
            )

    def __call__(self, batch: Batch) -> dict[str, Any]:
        if self._processes.team is None:
            ids, targets, offsets = map(self._on_device, batch)
            inputs: dict[str, Any] = {"input_ids": ids, "shift_labels": targets, "cu_seqlens": offsets}
        else:
            inputs = self._share(batch)
            offsets = inputs["cp_context"].cu_seqlens
        if self._compiled:
            mark_dynamic(offsets, 0)
        return inputs

    def _share(self, batch: Batch) -> dict[str, Any]:
        count, team, size = batch.targets.size, self._processes.team, self._processes.team_size
        ids, targets, offsets = _padded(batch, size * max(math.ceil(count / size), self._conv_size - 1))
        context = build_cp_context(self._on_device(offsets), team, self._conv_size, torch.from_numpy(offsets))
        own_ids, own_targets = (self._on_device(np.split(part, size, axis=1)[context.rank]) for part in (ids, targets))
        return {"input_ids": own_ids, "shift_labels": own_targets, "cp_context": context, "num_items_in_batch": count}

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._processes.device, non_blocking=True)


def _padded(batch: Batch, length: int) -> Batch:
    """With one more document, which has no targets. It is empty unless the last held-out sequence is short."""
    widths = (0, 0), (0, length - batch.targets.size)
    targets = np.pad(batch.targets, widths, constant_values=IGNORED)
    return Batch(np.pad(batch.input_ids, widths), targets, np.append(batch.offsets, length))
