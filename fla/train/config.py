"""A run's settings, and their checks."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from fla.cli.imports import import_all
from fla.data.entries import Entry, parse_entries
from fla.data.settings import format_settings, read_settings, read_value
from fla.models.contract.configs import has_keys
from fla.utils import check_keys, check_type

# An installed package holds a copy of the checkout's configs/.
_SHIPPED = (Path(__file__).parent / "configs", Path(__file__).parents[2] / "configs")
_TINY_KDA = {
    "model_type": "kda",
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "head_dim": 32,
    "intermediate_size": 256,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The keys of a config file; docs/training.md explains each. The defaults are configs/kda-tiny.yaml."""

    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    init_from: str | None = None
    fork_from: str | None = None
    imports: str | list[str] = dataclasses.field(default_factory=list)  # One name becomes a list.

    data: str | list[Any] | dict[str, Any] | None = None
    eval_data: str | list[Any] | dict[str, Any] | None = None
    column: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    encoding: str | None = None
    tokenizer: str | None = None
    max_tokens: int | None = None
    eval_tokens: int = 65536

    steps: int = 300
    seq_len: int = 128
    batch_size: int = 16
    micro_batch_size: int | None = None
    context_parallel: int = 1
    shard_size: int | None = None
    seed: int = 0

    optimizer: str = "adamw"
    learning_rate: float = 5e-3
    schedule: str = "cosine"
    warmup_steps: int | None = None
    decay_steps: int | None = None
    final_lr_fraction: float = 0.1
    weight_decay: float = 0.1
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    max_grad_norm: float | None = 1.0
    balance_experts: bool = True

    precision: str | None = None
    gradient_checkpointing: bool = False
    compile: bool = False
    cuda_graphs: bool | None = None

    output: str | None = None
    save_every: int | None = 1000
    keep_checkpoints: int = 3
    eval_every: int | None = None
    trackers: list[str] = dataclasses.field(default_factory=list)
    peak_tflops: float | None = None
    timeout_minutes: float | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_type(field.name, getattr(self, field.name), field.type)
        if isinstance(self.imports, str):
            object.__setattr__(self, "imports", [self.imports])
        for keys, (wanted, holds) in _LIMITS.items():
            for key in keys:
                value = getattr(self, key)
                if value is not None and not holds(value):
                    raise ValueError(f"{key} must be {wanted}, not {value!r}")
        if self.seq_len % self.context_parallel:
            raise ValueError(f"context_parallel ({self.context_parallel}) must divide seq_len ({self.seq_len})")
        if self.decay_steps is not None and self.schedule != "wsd":
            raise ValueError(f"decay_steps belongs to the schedule wsd, and this one is {self.schedule}")
        if (self.warmup_steps or 0) + (self.decay_steps or 0) > self.steps:
            phases = " and ".join(f"{k} ({v})" for k in ("warmup_steps", "decay_steps") if (v := getattr(self, k)))
            raise ValueError(f"{phases} must fit in steps ({self.steps})")
        parse_entries(vars(self))
        if not (self.model or self.init_from or self.fork_from):
            object.__setattr__(self, "model", dict(_TINY_KDA))

    def to_yaml(self) -> str:
        """Without the output, so that a run's folder can move."""
        return format_settings(dataclasses.asdict(self) | {"output": None})

    @property
    def entries(self) -> tuple[list[Entry], list[Entry]]:
        """The sources of `data`, and those of `eval_data`."""
        return parse_entries(vars(self))

    @property
    def wsd_decay_steps(self) -> int:
        return self.steps // 5 if self.decay_steps is None else self.decay_steps


_LIMITS = {
    ("steps", "batch_size", "micro_batch_size", "max_tokens", "eval_tokens"): ("at least 1", lambda x: x >= 1),
    ("save_every", "keep_checkpoints", "eval_every", "context_parallel", "shard_size"): (
        "at least 1",
        lambda x: x >= 1,
    ),
    ("warmup_steps", "decay_steps"): ("at least 0", lambda x: x >= 0),
    ("seq_len",): ("at least 2", lambda x: x >= 2),
    ("learning_rate", "max_grad_norm", "peak_tflops"): ("above 0 and finite", lambda x: 0 < x < math.inf),
    ("timeout_minutes",): ("above 0 and at most 10000", lambda x: 0 < x <= 10000),
    ("weight_decay",): ("at least 0 and finite", lambda x: 0 <= x < math.inf),
    ("final_lr_fraction",): ("from 0 to 1", lambda x: 0 <= x <= 1),
    ("adam_beta1", "adam_beta2"): ("at least 0 and below 1", lambda x: 0 <= x < 1),
    ("seed",): ("from 0 to 4294967295", lambda x: 0 <= x < 2**32),
    ("optimizer",): ("adamw or muon", lambda x: x in ("adamw", "muon")),
    ("schedule",): ("cosine or wsd", lambda x: x in ("cosine", "wsd")),
    ("precision",): ("bf16, fp8 or float32", lambda x: x in ("bf16", "fp8", "float32")),
    ("trackers",): ("a list of tensorboard and wandb", lambda x: all(name in ("tensorboard", "wandb") for name in x)),
    ("imports",): ("a list of files and modules", lambda x: all(isinstance(name, str) for name in x)),
    ("output", "init_from", "fork_from", "tokenizer"): ("a name or a path", bool),
    ("subset", "split", "revision", "encoding"): ("a name or a path", bool),
}

# As other trainers spell them, or as they belong to the model. These only guide the hint for an unknown key.
_OTHER_NAMES = {"lr": "learning_rate", "max_steps": "steps", "gradient_accumulation_steps": "micro_batch_size"}
_OTHER_NAMES |= {name: f"model.{name}" for name in (*_TINY_KDA, "vocab_size", "impl")}


def shipped_configs() -> dict[str, Path]:
    folder = next(filter(Path.is_dir, _SHIPPED), _SHIPPED[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """A file, or else the shipped config of that name."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.is_file():
        return path
    if str(name) not in shipped:
        raise FileNotFoundError(f"no config file at {name}; the shipped configs are {', '.join(shipped)}")
    return shipped[str(name)]


def load_config(path: str | Path | None = None, /, **overrides: Any) -> TrainConfig:
    """The defaults, replaced by the keys of a YAML file or a shipped config, and then by `overrides`.

    An override such as `model.hidden_size` replaces one entry of its section. With `fork_from`, the parent's keys are
    the defaults.
    """
    settings = {} if path is None else read_settings(find_config(path))
    settings |= {key: value for key, value in overrides.items() if "." not in key}
    if isinstance(parent := settings.get("fork_from"), str) and (file := settings_file(parent)):
        # A checkpoint may come from anyone, so it must not name code to run.
        settings = read_settings(file) | {"output": None, "imports": []} | settings
    is_new = settings.get("init_from") is None and parent is None
    if "model" not in settings and is_new and _takes_tiny_sizes(settings, overrides):
        settings["model"] = dict(_TINY_KDA)
    for key in sorted(overrides, key=lambda key: key.count(".")):  # A section first, or it would undo its entries.
        if "." in key:
            settings = _with_entry(settings, key.split("."), overrides[key], key)
    check_keys(settings, [field.name for field in dataclasses.fields(TrainConfig)], **_OTHER_NAMES)
    return TrainConfig(**settings)


def settings_file(checkpoint: str) -> Path | None:
    """The config that a checkpoint was trained with. One from before version 0.9 has only that of its run."""
    folder = Path(checkpoint).expanduser().resolve()
    places = [folder, folder.parent.parent] if folder.parent.name == "checkpoints" else [folder]
    return next(filter(Path.is_file, (place / "config.yaml" for place in places)), None)


def _takes_tiny_sizes(settings: dict[str, Any], overrides: dict[str, Any]) -> bool:
    """Other models name their sizes otherwise. Only an override runs `imports`: reading a stored config runs none."""
    if (name := overrides.get("model.model_type")) is None:
        return True
    import_all(TrainConfig(imports=settings.get("imports", [])).imports)
    return has_keys(name, _TINY_KDA)


def parse_override(key: str, text: str) -> Any:
    """The value of `key=text`. A name or a path stays as it is, even if it looks like a number or a list."""
    is_text = any(field.name == key and field.type == str | None for field in dataclasses.fields(TrainConfig))
    if is_text and text != "null":
        return text
    return read_value(key, f"[{text}]" if key in ("trackers", "imports") and not text.startswith("[") else text)


def _with_entry(section: Any, names: list[str], value: Any, key: str) -> Any:
    if not names:
        return value
    if not isinstance(section, dict | None):
        raise ValueError(f"{key} cannot be set: {section!r} has no entry {names[0]!r}")
    section = section or {}
    return section | {names[0]: _with_entry(section.get(names[0]), names[1:], value, key)}
