"""The case for the kernels of `generate`: a small hybrid model's logits, against one pass over the same tokens."""

from typing import Any

import torch

import fla
from fla import requirements
from fla.check.trial import NO_KERNELS, Results, Trial

PROMPT, NEW = 140, 12  # Attention takes the keys in several shares, and the steps go past one write of the state.
BOUND = 0.05
WIDTH = 256
CONFIG: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "head_dim": 64,
    # As the first layer, attention is not drowned out by another's larger output.
    "attn": {"layers": [0], "num_heads": 4, "num_kv_heads": 2, "norm_qk": True},
    "eos_token_id": None,
}


class Decoding:
    def __str__(self) -> str:
        return "Decoding: generate with a small hybrid of KDA and softmax attention, bfloat16"

    def obstacle(self, device: torch.device, impl: str) -> str | None:
        if not requirements.is_recent("transformers"):
            return str(requirements.refusal("fla.models", "transformers"))
        return None if impl == "fused" else NO_KERNELS

    def trial(self, device: torch.device, impl: str) -> Trial:
        def build(impl: str) -> Any:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return fla.KDAForCausalLM(fla.KDAConfig(**CONFIG, impl=impl)).to(device, torch.bfloat16).eval()

        model, texts = build(impl), []
        ids = torch.randint(CONFIG["vocab_size"], (2, PROMPT), generator=torch.Generator().manual_seed(0)).to(device)

        def run() -> Results:
            options = {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True}
            output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
            texts.append(output.sequences)
            return {"logits": torch.stack(output.logits, 1)}

        @torch.no_grad()
        def expect() -> Results:
            return {"logits": build("reference").double()(texts[0], use_cache=False).logits[:, PROMPT - 1 : -1]}

        return Trial(run, expect, lambda _: BOUND, calls=1)
