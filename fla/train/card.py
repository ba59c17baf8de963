"""The model card of a finished run: its data, its losses and the lines that load it."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from fla.data.entries import Entry
from fla.data.tokenizer import BYTES
from fla.models.contract.saving import how_to_load
from fla.reporting.history import read_lines
from fla.reporting.table import format_table
from fla.train.config import TrainConfig


def write_card(folder: Path, model: Any, config: TrainConfig, sources: list[dict[str, Any]], metrics: Path) -> None:
    """`sources` are `Mix.records`. The card is for publishing, so it names local files without their folders."""
    lines = [line for _, line in read_lines(metrics, skips_damage=True)] if metrics.is_file() else []
    last = lines[-1] if lines and lines[-1].get("step") == config.steps else {}
    trained, scored = config.entries
    rows = []
    for entry, record in zip([*trained, *scored], sources, strict=True):
        is_alone = len(trained) == 1 and entry in trained
        rows.append(
            {
                "Source": _code(_name_of(entry, record["commit"])),
                "Share": f"{100 * record['share']:.3g}%" if record["share"] else "only scored",
                "Held-out tokens": f"{record['held_out_tokens']:,}",
                "Held-out loss": _loss(last.get("eval_loss" if is_alone else f"eval_loss/{entry.name}")),
            }
        )
    parent = config.init_from or config.fork_from
    start = f"from {_code(_public(parent))}" if parent else "from random weights"
    tokenizer = config.tokenizer or parent or BYTES
    facts = {
        "Parameters": f"{model.num_parameters():,}",
        "Tokenizer": _code(_public(tokenizer)),
        "Tokens": f"{last['tokens']:,}" if isinstance(last.get("tokens"), int) else "-",
        "Steps": f"{config.steps:,}, each of {config.batch_size:,} sequences of {config.seq_len:,} tokens",
        "Optimizer": f"{config.optimizer}, with a peak learning rate of {config.learning_rate:g}",
        "Training loss of the last step": _loss(last.get("loss")),
        "Held-out loss": _loss(last.get("eval_loss")),
    }
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        datasets=list(dict.fromkeys(str(entry.path) for entry in trained if entry.source.on_hub)) or None,
        base_model=config.init_from if _is_hub_name(config.init_from) else None,
    )
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_code(metrics.resolve().parent.name)}",
        f"A causal language model, trained {'as it was given' if 'built' in config.model else start} with fla-delta. "
        "Losses are in nats per token, and compare only between models with the same tokenizer.",
        "## Training",
        format_table([{"Quantity": name, "Value": value} for name, value in facts.items()]),
        "## Data",
        format_table(rows),
        how_to_load(model),
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8", errors="replace")


def _name_of(entry: Entry, commit: str | None) -> str:
    if entry.source.on_hub:
        return entry.name + (f" at {commit[:12]}" if commit else "")
    return entry.name.replace(entry.path, _public(entry.path)) if entry.path else entry.name


def _is_hub_name(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"\w[\w.-]*/(?!final$)\w[\w.-]*", name) and not Path(name).parent.exists())


def _public(name: str) -> str:
    """A hub name, or the end of a path. A run's folder goes with its final/ or its checkpoint."""
    if _is_hub_name(name):
        return name
    return re.sub(r"^.*?/(?=[^/]+(/final|/checkpoints/step-\d+)?$)", "", Path(name).as_posix())


def _code(text: str) -> str:
    """A span in which Markdown and HTML mean nothing."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * ("`" in text)
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"


def _loss(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, int | float) else "-"
