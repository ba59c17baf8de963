"""Pretrain a KDA or Gated DeltaNet language model. With no arguments: a tiny KDA on Python's standard library."""

import argparse
import statistics
import sys

import torch
from tqdm import tqdm
from transformers.utils import logging

from fla.train import Trainer, load_config

_SAMPLE_TOKENS = 160


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fla.train", description=__doc__, allow_abbrev=False)
    parser.add_argument("config", nargs="?", metavar="CONFIG.yaml", help="the run's settings; a flag overrides its key")
    parser.add_argument("--data", metavar="PATH", help="a text file, a folder of them, or a glob in quotes")
    parser.add_argument("--steps", type=int, metavar="N", help="optimizer steps")
    parser.add_argument("--output", metavar="DIR", help="a new or empty folder (default: a new one under runs/)")
    flags = {key: value for key, value in vars(parser.parse_args(argv)).items() if value is not None}

    logging.disable_progress_bar()
    try:
        trainer = Trainer(load_config(flags.pop("config", None), **flags))
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    try:
        _train(trainer)
    except FloatingPointError as error:
        sys.exit(f"error: {error}")
    trainer.accelerator.end_training()


def _train(trainer: Trainer) -> None:
    show = trainer.accelerator.print
    show(_describe(trainer), flush=True)
    speeds = []
    # A log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(total=trainer.config.steps, unit="step", mininterval=interval, disable=not trainer.folder) as bar:
        for metrics in trainer.run():
            speeds.append(metrics["tokens_per_second"])
            bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {speeds[-1]:,.0f} tokens/s", refresh=False)
            bar.update()
    if trainer.folder:
        show(f"held-out loss: {metrics['eval_loss']:.3f} nats a byte")
        show(f"speed: {statistics.median(speeds):,.0f} tokens/s (median step)")
        show(f"saved: {trainer.folder / 'final'}")
        # A sample can hold any character, and the terminal's encoding may not.
        encoding = sys.stdout.encoding or "utf-8"
        show("sample:", _sample(trainer).encode(encoding, "replace").decode(encoding), sep="\n")


def _describe(trainer: Trainer) -> str:
    config, accelerator, device = trainer.config, trainer.accelerator, trainer.device
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    precision = "bf16" if accelerator.mixed_precision == "bf16" else "float32"
    return (
        f"device: {name}, impl: {trainer.impl.value}, precision: {precision}, processes: {accelerator.num_processes}\n"
        f"model: {trainer.model.config.model_type}, {trainer.model.num_parameters():,} parameters\n"
        f"data: {config.data or 'the Python standard library'}, "
        f"{trainer.train_data.size:,} tokens to train on and {trainer.eval_data.size:,} held out\n"
        f"output: {trainer.folder}"
    )


def _sample(trainer: Trainer) -> str:
    """The start of a held-out sequence and the model's continuation, less what would control a terminal."""
    prompt = torch.tensor([trainer.eval_data[0, :32].tolist()], device=trainer.device)
    ids = trainer.model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_SAMPLE_TOKENS,
        do_sample=True,
        temperature=0.7,
        use_cache=True,
    )
    text = trainer.tokenizer.decode(ids[0], skip_special_tokens=True)
    return "".join(character for character in text if character.isprintable() or character in "\n\t")


if __name__ == "__main__":
    main()
