"""Results as Markdown. They are {"facts": {...}, "cases": {case: {side: row}}}."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks import tables
from benchmarks.cases import FINE_TUNING, TRAIN
from benchmarks.finetuning import RANK
from benchmarks.generation import FEW_TOKENS, NEW_TOKENS, REPEATS, TOP_K, TOP_P
from benchmarks.models import VOCABULARY
from benchmarks.nvidia import PLANS
from benchmarks.sides import SIDES
from benchmarks.tuning import CANDIDATE_MS

TOLERANCE = 0.1  # Both sides round to bf16 at every stage; a wrong result is off by about 1.
FINETUNING_NOTE = f"""\
A step is a forward pass under autocast, a backward pass and fused AdamW, on one packed row of new documents and with
random bf16 weights. LoRA has rank {RANK} on all linear layers. Each cell has the stack's figure, then `fla.patch`'s.
The stack is transformers with the peer's ops, convolution and gated norm, Liger Kernel, torch's flash attention and
TRL's fused head. The peak is all that torch reserved."""
NO_WGMMA_NOTE = """\
Both sides run with `DISABLE_MMA_V3=1`, and the peer is tuned again for it. Ours also has `FLA_GLUON=portable`, for the
code and the launch configurations of sm_89. The card is still a Hopper, so this only hints at an older one's ratios."""
CUDNN_NOTE = f"""\
Its plans {" and ".join(f"`{plan}`" for plan in PLANS.values())}, and ours, on the inputs that those take:
unit queries and keys, a float32 beta, and float32 gates that are already activated and cut off at -5."""
LAYERS_NOTE = f"""\
{TRAIN.batch} {tables.TIMES} {TRAIN.tokens:,} tokens and {TRAIN.heads} heads, with the same bf16 weights on both sides.
The model has {VOCABULARY:,} words, and its step includes the loss."""
PATCHED_NOTE = f"""\
transformers' own modules on {FINE_TUNING.tokens:,} packed tokens in bf16: unpatched on the peer's ops, and under \
`fla.patch`.
Only time and memory are compared, since documents leak through the unpatched mixers."""
GENERATION_NOTE = f"""\
A job is a plain `generate` of {NEW_TOKENS} new tokens, with random bf16 weights. Sampling uses `top_k={TOP_K}` and
`top_p={TOP_P}`, on prompts that are padded on the left. Each call has another prompt length, a few tokens below the one
shown. Each cell has the other side's figure, then ours. For KDA that side is flash-linear-attention's own model. For
Qwen3.5 it is transformers with flash-linear-attention's ops, convolution and gated norm and with Liger Kernel, and ours
is `fla.patch`. The other side is bound by the CPU, so its kernels are not autotuned.
Times are wall times, the best of {REPEATS} calls after a warm-up. The time per token comes from the difference between
calls of {NEW_TOKENS} and {FEW_TOKENS} new tokens. Its memory bound is the time to read the weights, keys and values and
to read and write the float32 states, at the speed of a copy. The peak is all that torch reserved."""
PRETRAINING_NOTE = """\
Forward, backward, clipping and fused AdamW by wall time, with float32 weights under bf16 autocast and no torch.compile.
The peak includes weights and optimizer. Llama holds all its logits at once, and ours a slice at a time."""


def distance(x: list[float], base: list[float]) -> float:
    return math.dist(x, base) / (math.hypot(*base) or 1e-30) if len(x) == len(base) else math.inf


def compare(rows: dict[str, Any]) -> None:
    """Replace the sides' samples by their relative L2 distances from the first side's, the peer's if it ran."""
    samples = {side: row.pop("samples") for side, row in rows.items() if "samples" in row}
    base = min(samples, key=list(SIDES).index, default="")
    for side in samples.keys() - {base}:
        distances = {name: distance(samples[side].get(name, []), x) for name, x in samples[base].items()}
        rows[side] |= {"compared_with": base, "distances": distances}


def problems(results: dict[str, Any]) -> list[str]:
    """One line for each, with the cases and sides that have it."""
    found: dict[str, list[str]] = {}
    for case, rows in results["cases"].items():
        for side, row in rows.items():
            if "error" in row:
                found.setdefault(f"failed: {' '.join(row['error'].split())[-400:]}", []).append(f"{case} ({side})")
            if far := [f"{name} by {x:.2g}" for name, x in row.get("distances", {}).items() if not x <= TOLERANCE]:
                problem = f"differs from {row['compared_with']} in {', '.join(far)}"
                found.setdefault(problem, []).append(f"{case} ({side})")
    return [f"{', '.join(where)}: {problem}" for problem, where in found.items()]


def table(rows: tables.Table) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def costliest_kernel(results: dict[str, Any]) -> str:
    """One float32 product in the peer's loss can decide the model's ratio, which then says little about the layers."""
    times: dict[str, float] = defaultdict(float)
    for launch in results["cases"].get("model:train", {}).get("peer", {}).get("step", {}).get("kernels_us", []):
        microseconds, _, name = launch.partition(" ")
        times[name] += float(microseconds)
    if not times:
        return ""
    name = max(times, key=times.__getitem__)
    return f"\nThe peer's model spends {100 * times[name] / sum(times.values()):.0f} % of its step in `{name}`."


def sections(results: dict[str, Any]) -> Iterator[tuple[str, str, tables.Table]]:
    """Each table, after its title and its note."""
    yield "Fine-tuning", FINETUNING_NOTE, tables.finetuning_table(results)
    yield "Generation", GENERATION_NOTE, tables.generation_table(results)
    for name, title in tables.PASSES.items():
        yield title, "", tables.ops_table(results, name)
    no_wgmma = tables.pair_table(results, "peer-no-wgmma", "ours-no-wgmma", of=any)
    yield "Without Hopper's products", NO_WGMMA_NOTE, no_wgmma
    yield "Without recomputing", "", tables.pair_table(results, "ours", "no-recompute", ("step",))
    yield f"Beside cuDNN {results['facts'].get('cudnn', '')}", CUDNN_NOTE, tables.pair_table(results, "cudnn", "ours")
    yield "Layers and model", LAYERS_NOTE + costliest_kernel(results), tables.layers_table(results)
    yield "Patched mixers", PATCHED_NOTE, tables.layers_table(results, "patched")
    yield "Pretraining", PRETRAINING_NOTE, tables.pretraining_table(results)
    for name, title in tables.PASSES.items():
        yield f"{title}, for one sequence of 16 heads", "", tables.sweep_table(results, name)


def markdown(results: dict[str, Any]) -> str:
    facts, notes = results["facts"], []
    if "card" in facts:
        notes.append(f"{facts['card']}, torch {facts['torch']}, Triton {facts['triton']}.")
        notes.append("Inputs are bf16 with heads of 128, unless marked. Some rows name a model that uses their shape.")
    if "peer" in facts:
        notes.append(f"The peer is flash-linear-attention {facts['peer']}, tuned by its own autotuner.")
        notes.append(f"Each candidate ran for {CANDIDATE_MS} ms, on each shape; the sweep was tuned at 8,192 tokens.")
    if "trl" in facts:
        notes.append(f"The stack has Liger Kernel {facts['liger_kernel']} and TRL {facts['trl']}.")
    if facts.get("guard_lifted"):
        notes.append(f"Its guard against Triton {facts['triton']} on Hopper was lifted for the timing.")
    notes.append("Times are the kernels' milliseconds, unless marked. In bold is the peer's figure over ours.")
    notes.append("Launches and peak memory beyond the inputs are the peer's, then ours.")
    if "bytes_per_ms" in facts:
        speed = f"{facts['bytes_per_ms'] / 1e6:,.0f} GB/s"
        notes.append(f"Traffic alone is the time to move the inputs, outputs and gradients at a copy's {speed}.")
    parts = ["\n".join(notes)]
    for title, note, lines in sections(results):
        if len(lines) > 1:
            parts += filter(None, [f"### {title}", note, table(lines)])
    if found := problems(results):
        parts += ["### Problems", "\n".join(f"- {line}" for line in found)]
    return "\n\n".join(parts) + "\n"
