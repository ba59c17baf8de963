"""What is timed. A new case is a line in CASES, and a function in ops.py or models.py if none there makes its call."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal, NamedTuple

import torch

from benchmarks import finetuning, generation, models, nvidia, patched
from benchmarks.calls import Call, Shape
from benchmarks.ops import channel_gla, decode, delta, gdn, gdn2, gla, kda, sdpa


class Case(NamedTuple):
    label: str
    draw: Callable[..., Call]  # Takes the shape, and the options of a side
    shape: Shape
    group: Literal["finetuning", "ops", "cudnn", "layers", "patched", "generation", "pretraining", "sweep"] = "ops"
    passes: tuple[str, ...] = ("forward", "step")  # None, if the call is a whole job
    host_bound: bool = False  # Judged by wall time, not by the kernels' time
    tuned_on: str = ""  # Another case, whose autotuning the peer reuses here
    needs: str = ""  # A module that is slow to import


TRAIN, PACKED = Shape(8, 4096, 16, 16), Shape(1, 32768, 16, 16, packed_median=math.exp(6.5))
TALL, HALF = Shape(8, 4096, 8, 8, V=256), TRAIN._replace(dtype=torch.float16)
LONG, SHORT = Shape(1, 65536, 4, 4), Shape(1, 512, 16, 16)
SWEPT = {"kda": ("KDA", kda), "gdn": ("Gated DeltaNet", gdn), "sdpa": ("Causal SDPA", sdpa)}
CHAT, ROLLOUT, TOKEN = Shape(1, 512, 16, 16), Shape(64, 256, 16, 16), Shape(1, 1, 32, 32)
PRETRAINED = {"kda": "kda-340m", "gdn": "gated-deltanet-340m", "hybrid": "kda-hybrid-340m"}
PRETRAINING_SHAPES = (Shape(8, 4096, 8, 8), Shape(1, 32768, 8, 8))
FINE_TUNING = Shape(1, 8192, 16, 32, packed_median=PACKED.packed_median)
JOB = Shape(1, 8192, 16, 16, packed_median=math.exp(6.2))
LORA_JOB = JOB._replace(value_heads=32)

tuning = partial(Case, group="finetuning", passes=(), needs="transformers.modeling_utils")
all_weights = partial(tuning, "Qwen3.5-0.8B, all weights", partial(finetuning.job, size="0.8B"))
lora = partial(tuning, "Qwen3.5-4B, LoRA, checkpointing", partial(finetuning.job, size="4B", lora=True))
layers = partial(Case, shape=TRAIN, group="layers", needs="fla.models")
patching = partial(Case, group="patched", passes=("step",), needs="transformers.modeling_utils")
kda_job = partial(Case, group="generation", passes=(), needs="fla.models")
qwen_job = partial(kda_job, needs="transformers.modeling_utils")
pretraining = partial(Case, group="pretraining", passes=(), needs="fla.models")

CASES = {
    "finetune:full": all_weights(JOB),
    "finetune:short": all_weights(JOB._replace(tokens=2048)),
    "finetune:lora": lora(LORA_JOB),
    "finetune:long": lora(LORA_JOB._replace(tokens=65536, packed_median=math.exp(9))),
    "kda:train": Case("KDA", kda, TRAIN),
    "kdastrong:train": Case("KDA, strong gates", partial(kda, gates="strong"), TRAIN, tuned_on="kda:train"),
    "kdabound:train": Case("KDA, bounded gate", partial(kda, gates="bounded"), TRAIN),
    "kda:packed": Case("KDA, packed", kda, PACKED),
    "kda:chats": Case("KDA, packed short chats", kda, PACKED._replace(packed_median=math.exp(4.4))),
    "kda:half": Case("KDA, float16", kda, HALF),
    "kda:prefill": Case("KDA: Kimi-Linear", kda, Shape(1, 8192, 32, 32)),
    "kda:tall": Case("KDA: Ai2's KDA", kda, TALL),
    "kda:long": Case("KDA", kda, LONG),
    "kda:short": Case("KDA", kda, SHORT, host_bound=True),
    "gdn:train": Case("Gated DeltaNet", gdn, TRAIN),
    "gdn:packed": Case("Gated DeltaNet, packed", gdn, PACKED),
    "gdn:half": Case("Gated DeltaNet, float16", gdn, HALF),
    "gdn:grouped": Case("Gated DeltaNet, 16 key heads: Qwen3-Next, larger Qwen3.5", gdn, Shape(1, 8192, 16, 32)),
    "gdn:olmo": Case("Gated DeltaNet: OLMo-Hybrid", gdn, Shape(2, 8192, 30, 30, K=96, V=192)),
    "gdn:tall": Case("Gated DeltaNet: `expand_v=2`", gdn, TALL),
    "gdn:wide": Case("Gated DeltaNet: `GatedDeltaNet()`'s defaults", gdn, Shape(8, 4096, 6, 6, K=256, V=512)),
    "gdn:long": Case("Gated DeltaNet", gdn, LONG),
    "gdn:short": Case("Gated DeltaNet", gdn, SHORT, host_bound=True),
    "gla:train": Case("Simple GLA", gla, TRAIN),
    "gla:long": Case("Simple GLA", gla, LONG),
    "delta:train": Case("DeltaNet", delta, TRAIN),
    "channelgla:train": Case("GLA", channel_gla, TRAIN),
    "gdn2:train": Case("Gated DeltaNet-2", gdn2, TRAIN),
    "decode:b1": Case("KDA, decoding", decode, TOKEN, passes=("forward",)),
    "decode:wall": Case("KDA, decoding", decode, TOKEN, passes=("forward",), host_bound=True),
    "decode:b128": Case("KDA, decoding", decode, TOKEN._replace(batch=128), passes=("forward",)),
    "cudnn:kda:train": Case("KDA", partial(nvidia.plain, rule="kda"), TRAIN, "cudnn"),
    "cudnn:kda:prefill": Case("KDA", partial(nvidia.plain, rule="kda"), Shape(1, 8192, 32, 32), "cudnn"),
    "cudnn:kda:long": Case("KDA", partial(nvidia.plain, rule="kda"), LONG, "cudnn"),
    "cudnn:gdn:train": Case("Gated DeltaNet", partial(nvidia.plain, rule="gdn"), TRAIN, "cudnn"),
    "kdalayer:train": layers("KDA layer", partial(models.layer, name="KimiDeltaAttention"), tuned_on="kda:train"),
    "gdnlayer:train": layers("Gated DeltaNet layer", partial(models.layer, name="GatedDeltaNet"), tuned_on="gdn:train"),
    "deltalayer:train": layers("DeltaNet layer", partial(models.layer, name="DeltaNet", expand_k=1)),
    "glalayer:train": layers("GLA layer", partial(models.layer, name="GatedLinearAttention", expand_k=0.5)),
    "gdn2layer:train": layers("GDN-2 layer", partial(models.layer, name="GatedDeltaNet2"), tuned_on="gdn2:train"),
    "model:train": layers("KDA model, 2 layers", models.loss, passes=("step",), tuned_on="kda:train"),
    "patched:qwen": patching(
        "Qwen3.5's mixer, 2,048 wide", partial(patched.mixer, model_type="qwen3_5_text", width=2048), FINE_TUNING
    ),
    "patched:kimi": patching(
        "Kimi-Linear's mixer, 2,304 wide",
        partial(patched.mixer, model_type="kimi_linear", width=2304),
        FINE_TUNING._replace(heads=32),
    ),
    "generate:kda:chat": kda_job("KDA 1.3B, greedy", generation.job, CHAT),
    "generate:kda:rollout": kda_job("KDA 1.3B, sampled", partial(generation.job, sampled=True), ROLLOUT),
    "generate:qwen:chat": qwen_job("Qwen3.5-0.8B, greedy", partial(generation.job, qwen="0.8B"), CHAT),
    "generate:qwen:rollout": qwen_job(
        "Qwen3.5-4B, sampled", partial(generation.job, qwen="4B", sampled=True), ROLLOUT._replace(value_heads=32)
    ),
}
for shape in PRETRAINING_SHAPES:
    CASES |= {
        f"pretrain:{name}:{shape.tokens}": pretraining(f"`{config}`", partial(models.pretrain, config=config), shape)
        for name, config in PRETRAINED.items()
    }
    CASES[f"pretrain:llama:{shape.tokens}"] = pretraining(
        "Llama, SDPA", models.pretrain_llama, shape, needs="transformers.models.llama.modeling_llama"
    )
CASES |= {
    f"sweep:{rule}:{2**power}": Case(label, draw, Shape(1, 2**power, 16, 16), "sweep", tuned_on=f"sweep:{rule}:8192")
    for rule, (label, draw) in SWEPT.items()
    for power in range(9, 18)
}


def select(patterns: Sequence[str]) -> list[str]:
    """A pattern is a case's name, its leading parts (`kda`, `sweep:gdn`) or a wildcard (`*:train`)."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in CASES if fnmatchcase(name, pattern) or name.startswith(f"{pattern}:")]
        if not found:
            raise ValueError(f"no case matches {pattern!r}; the cases are {', '.join(CASES)}")
        chosen.update(found)
    return [name for name in CASES if name in chosen]
