"""The harness's model `fla`. Importing this registers it, and needs `lm_eval`."""

import copy
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from fla.data.tokenizer import document_marks
from fla.models.contract import drive
from fla.models.contract.loading import explain_missing_model, load_model
from fla.utils import check_flags, check_sizes

NO_LIMIT = 2**40


@register_model("fla")
class DeltaLM(HFLM):
    """`HFLM`, except that it cuts no text for a recurrent model, sums in float32 and scores no added special token."""

    def __init__(
        self, pretrained: Any = None, max_length: int | None = None, device: str | None = None, **kwargs: Any
    ) -> None:
        if pretrained is None:
            raise ValueError("name the model: --model_args pretrained=FOLDER")
        if max_length is not None:
            check_sizes(max_length=max_length)
        check_flags(add_bos_token=kwargs.get("add_bos_token"))
        # `HFLM` would swap a device that it does not know for one that it does.
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
        if device is not None and device not in devices:
            raise ValueError(f"the device {device!r} is not among this machine's: {', '.join(devices)}")
        defaults = {"backend": "causal", "softmax_dtype": "float32"}
        super().__init__(pretrained, device=device or devices[0], **defaults | kwargs)
        driver = drive(self.model)
        if self.backend == "causal":
            driver.check_causal()
        self._max_length = max_length or driver.limits.context or NO_LIMIT
        self._mark_only_starts()

    def _mark_only_starts(self) -> None:
        """Some tokenizers ignore `add_bos_token`. Others append an end token, which would be scored for the answer."""

        def marks() -> tuple[bool, bool]:
            ids, bare = (self.tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
            return ids[:1] != bare[:1], ids[-1:] != bare[-1:]

        # The harness adds either all of a tokenizer's marks or none.
        self.add_bos_token: bool = marks()[0] if self.add_bos_token is None else bool(self.add_bos_token)
        if not self.add_bos_token or marks() == (True, False):
            return
        self.tokenizer: Any = copy.deepcopy(self.tokenizer)  # It may be the caller's.
        self.tokenizer.bos_token = self.tokenizer.convert_ids_to_tokens(document_marks(self.tokenizer)[0])
        self.tokenizer.add_bos_token, self.tokenizer.add_eos_token = True, False
        if marks() != (True, False):
            raise ValueError("this tokenizer cannot add a start token alone: add add_bos_token=False to --model_args")

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        """The harness puts the start token before the text itself, so a second one would be scored."""

        def encode(text: str) -> list[int]:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            return ids[1:] if ids[:1] == [self.prefix_token_id] else ids

        with patch.object(self, "tok_encode", encode):
            return super().loglikelihood_rolling(requests, disable_tqdm)

    def _get_config(self, pretrained: str, **kwargs: Any) -> None:
        with explain_missing_model(pretrained, kwargs.get("subfolder", "")):
            super()._get_config(pretrained, **kwargs)

    def _create_model(self, *args: Any, **kwargs: Any) -> None:
        loader = SimpleNamespace(from_pretrained=functools.partial(load_model, kind=self.AUTO_MODEL_CLASS))
        with patch.object(self, "AUTO_MODEL_CLASS", loader):
            super()._create_model(*args, **kwargs)

    def _detect_batch_size(self, requests: Sequence | None = None, pos: int = 0) -> int:
        if not requests and self.max_length == NO_LIMIT:
            raise ValueError(
                "for generation and perplexity tasks, --batch_size auto tries batches of max_length tokens: "
                "add max_length=N to --model_args, or give a batch size"
            )
        return super()._detect_batch_size(requests, pos)
