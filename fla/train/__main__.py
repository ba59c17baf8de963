"""Pretrain KDA, Gated DeltaNet or any other causal LM. With no arguments: a tiny KDA on Python's standard library.

Running the same command again resumes.
"""

import argparse
import contextlib
import os
import re
import signal
import statistics
import sys
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils import logging

from fla.cli.flags import Parser, exit_on_error
from fla.cli.imports import IMPORTS_FLAG, import_all
from fla.data.entries import from_command
from fla.data.sources import FLAGS
from fla.models.contract.limits import limits_of
from fla.models.contract.loading import load_model, with_fused_mixers
from fla.train import TrainConfig, Trainer, load_config
from fla.train.config import parse_override, shipped_configs
from fla.train.origin import Origin

_PROMPT_TOKENS, _SAMPLE_TOKENS = 32, 160
_STOPS = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGXCPU")  # Schedulers warn of a job's end with the last three.
_REPEATED = ("data", "eval_data", "imports")
_FLAGS = FLAGS | {
    "data": ("PATH", FLAGS["data"][1] + ", or '{path: PATH, weight: 2}'; repeat it for a mix"),
    "eval_data": ("PATH", "a source that is only scored; may be repeated"),
    "tokenizer": ("NAME", "a tokenizer's folder or hub name (default: bytes)"),
    "max_tokens": ("N", "tokenize no more than this"),
    "init_from": ("DIR", "start from this model's weights"),
    "fork_from": ("CHECKPOINT", "go on from its weights, optimizer, step and place in the data, with new settings"),
    "imports": IMPORTS_FLAG,
    "steps": ("N", "optimizer steps"),
    "save_every": ("N", "steps between checkpoints"),
    "output": ("DIR", "a new folder, or that of the run to resume (default: under runs/)"),
}


def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.train", __doc__)
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG] [key=value]",
        help=f"a YAML file or one of {', '.join(shipped_configs())}; then keys to override, as model.hidden_size=64",
    )
    for key, (metavar, meaning) in _FLAGS.items():
        options: Any = {"action": "append"} if key in _REPEATED else {}
        parser.add_argument("--" + key.replace("_", "-"), metavar=metavar, help=meaning, **options)
    parser.add_argument("--tokenize-only", action="store_true", help="fill the token cache and stop; needs no GPU")
    args = parser.parse_intermixed_args(argv)

    logging.disable_progress_bar()
    launcher = os.getppid()
    with exit_on_error((ValueError, OSError, RuntimeError)):
        config = _config_of(args)
        if args.tokenize_only:
            import_all(config.imports)
            origin = Origin(config)
            for corpus in origin.load_data(origin.load_tokenizer()).corpora:
                print(f"{corpus.size:,} tokens of {len(corpus.starts):,} documents in {corpus.folder}")
            return
        trainer = Trainer(config)
    try:
        status: int | str = _train(trainer, launcher)
    except FloatingPointError as error:
        status = f"error: {error}; no checkpoint was touched. A new run with a lower learning_rate may help"
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
    trainer.processes.leave()  # Not after an error that may be this process's alone: it would wait for the others.
    if status:
        sys.exit(status)


def _config_of(args: argparse.Namespace) -> TrainConfig:
    pairs = [(key, text) for key in _FLAGS if (text := getattr(args, key)) is not None]
    files = []
    for setting in args.settings:
        if re.match(r"[\w.-]+=", setting) and not os.path.isfile(setting):
            pairs.append(tuple(setting.split("=", 1)))
        else:
            files.append(setting)
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} are both taken for the config; put a glob for --data in quotes")
    overrides: dict[str, Any] = {}
    for key, text in pairs:
        if key in overrides:
            raise ValueError(f"{key} is given twice")
        if key in ("data", "eval_data"):
            overrides[key] = from_command(key, text if isinstance(text, list) else [text])
        else:
            overrides[key] = text if isinstance(text, list) else parse_override(key, text)
    return load_config(*files, **overrides)


def _train(trainer: Trainer, launcher: int) -> int:
    """Returns the exit status."""
    is_main, steps = trainer.processes.is_main, trainer.config.steps
    if is_main:
        print(_describe(trainer), flush=True)
    lines, stopped_by = _show_progress(trainer, launcher)
    if trainer.step < steps:
        if is_main:
            with contextlib.suppress(OSError):  # After a hang-up, nothing may be left to write to.
                print(f"stopped after step {trainer.step} and saved it; the same command resumes", flush=True)
        return 128 + stopped_by
    if is_main:
        if lines:
            loss = lines[-1].get("eval_loss")
            print("held-out loss:", "none for the data as a whole" if loss is None else f"{loss:.3f} nats a token")
            for key in (key for key in lines[-1] if key.startswith("eval_loss/")):
                print(f"  {key.removeprefix('eval_loss/')}: {lines[-1][key]:.3f}")
            print("median step:", _speed(lines))
        print(f"saved: {trainer.folder / 'final'}")
        # A sample can hold any character, and the terminal's encoding may not.
        encoding = sys.stdout.encoding or "utf-8"
        print(_sample(trainer).encode(encoding, "replace").decode(encoding))
    return 0


def _show_progress(trainer: Trainer, launcher: int) -> tuple[list[dict[str, Any]], int]:
    """Run until the end or a signal. Returns the steps' metrics, and the signal."""
    lines, stopped_by = [], signal.SIGTERM

    def stop(number: int, frame: Any) -> None:
        nonlocal stopped_by
        stopped_by = signal.Signals(number)
        trainer.stop()
        if stopped_by.name == "SIGHUP":
            bar.disable = True  # The terminal or the pipe may be gone, and a failed write would end the run unsaved.
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait.

    # A log file gets a line now and then, not ten a second.
    options: Any = {"mininterval": 0.1 if sys.stderr.isatty() else 5, "disable": not trainer.processes.is_main}
    bar = tqdm(total=trainer.config.steps, initial=trainer.step, unit="step", **options)
    numbers = [getattr(signal, name) for name in _STOPS if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to go on.
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        with bar:
            for metrics in trainer.run():
                lines.append(metrics)
                bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {_speed([metrics])}", refresh=False)
                bar.update()
                # With one process, `accelerate launch` 1.15 dies of a SIGTERM without passing it on.
                if "ACCELERATE_MIXED_PRECISION" in os.environ and os.getppid() != launcher:
                    trainer.stop()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return lines, stopped_by


def _speed(lines: list[dict[str, Any]]) -> str:
    text = f"{statistics.median(line['tokens_per_second'] for line in lines):,.0f} tokens/s"
    if lines[-1]["mfu"] is not None:
        text += f", {statistics.median(line['mfu'] for line in lines):.1%} MFU"
    return f"{text}, {lines[-1]['peak_memory_gb']:.1f} GB"


def _describe(trainer: Trainer) -> str:
    config, processes, device = trainer.config, trainer.processes, trainer.device
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    kind = " (FSDP2)" if processes.sharded else " (DDP)" if processes.count > 1 else ""
    kind += f", sharded over {processes.shard_size}" if config.shard_size else ""
    kind += f", {processes.team_size} to a sequence" if processes.team_size > 1 else ""
    kind += ", with CUDA graphs" if trainer.is_graphed else ""
    attention = f", attention: {trainer.attention}" if trainer.attention else ""
    return (
        f"device: {name}, impl: {trainer.impl.value}, precision: {processes.precision}, "
        f"processes: {processes.count}{kind}\n"
        f"model: {trainer.model.config.model_type}, {trainer.model.num_parameters():,} parameters{attention}\n"
        f"{trainer.mix.describe(config.steps * config.batch_size)}\n"
        f"output: {trainer.folder}" + (f", which has {trainer.step} of {config.steps} steps" if trainer.step else "")
    )


def _sample(trainer: Trainer) -> str:
    """The start of a held-out sequence and the saved model's continuation, less what would control a terminal."""
    model = load_model(trainer.folder / "final")  # The one in hand may be sharded.
    # One card need not have room for a model that was sharded.
    device = torch.device("cpu") if trainer.processes.sharded and trainer.processes.count > 1 else trainer.device
    length = min(_PROMPT_TOKENS + _SAMPLE_TOKENS, limits_of(model.config).context or sys.maxsize)
    sequences = trainer.mix.parts[0]
    start = sequences.pack(sequences.held_out[:1] or [0]).input_ids[:, : min(_PROMPT_TOKENS, length // 2)]
    prompt = torch.from_numpy(start).to(device)
    try:
        ids = with_fused_mixers(model.to(device)).generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(_SAMPLE_TOKENS, length - start.size),
            do_sample=True,
            temperature=0.7,
            use_cache=True,
        )
    except Exception as error:  # Code that we do not know can fail in any way, and the run is done and saved.
        return f"no sample, since the saved model's generate fails with {type(error).__name__}: {error}"
    text = str(trainer.tokenizer.decode(ids[0], skip_special_tokens=True))
    return "sample:\n" + "".join(character for character in text if character.isprintable() or character in "\n\t")


if __name__ == "__main__":
    main()
