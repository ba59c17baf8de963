"""The harness's model `fla`. Importing this registers it, and needs `lm_eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from fla.train.model import explain_missing_model
from fla.utils import check_sizes

NO_LIMIT = 2**40


@register_model("fla")
class DeltaLM(HFLM):
    """`HFLM`, except that it cuts no text unless given `max_length`, and sums log-likelihoods in float32."""

    def __init__(
        self, pretrained: Any = None, max_length: int | None = None, device: str | None = None, **kwargs: Any
    ) -> None:
        if pretrained is None:
            raise ValueError("name the model: --model_args pretrained=FOLDER")
        if max_length is not None:
            check_sizes(max_length=max_length)
        # `HFLM` would swap a device that it does not know for one that it does.
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
        if device is not None and device not in devices:
            raise ValueError(f"the device {device!r} is not among this machine's: {', '.join(devices)}")
        defaults = {"backend": "causal", "softmax_dtype": "float32"}
        super().__init__(
            pretrained, max_length=max_length or NO_LIMIT, device=device or devices[0], **defaults | kwargs
        )

    def _get_config(self, pretrained: str, **kwargs: Any) -> None:
        folder = Path(pretrained, kwargs.get("subfolder", "")) if Path(pretrained).is_dir() else None
        with explain_missing_model(pretrained, folder):
            super()._get_config(pretrained, **kwargs)

    def _detect_batch_size(self, requests: Sequence | None = None, pos: int = 0) -> int:
        if not requests and self.max_length == NO_LIMIT:
            raise ValueError(
                "for generation and perplexity tasks, --batch_size auto tries batches of max_length tokens: "
                "add max_length=N to --model_args, or give a batch size"
            )
        return super()._detect_batch_size(requests, pos)
