"""Time the trainer's steps on one GPU, alone or as one of several processes.

The others do not exist: torch's fake process group stands in for them, which leaves out only the communication.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from fla.train import Trainer, load_config
from fla.train.config import parse_override
from fla.train.parallel import Processes

WARM_UP = 3  # Steps that are not counted


@contextlib.contextmanager
def as_first_of(processes: int, sharded: bool) -> Iterator[None]:
    def keep_own_part(output: Tensor, input: Tensor, **_: Any) -> None:  # The fake one may leave it unwritten.
        output.copy_(input[: len(output)])

    def wrap(*args: Any, wrap: Any = Processes.wrap) -> Any:  # DDP cannot read a fake reduction's result.
        if isinstance(replica := wrap(*args), DistributedDataParallel):
            replica.register_comm_hook(None, noop_hook)
        return replica

    launched = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
    names = [name for name in ("reduce_scatter_tensor", "reduce_scatter_single") if hasattr(dist, name)]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
    try:
        with (
            mock.patch.dict(os.environ, launched | {"ACCELERATE_USE_FSDP": str(sharded)}),
            mock.patch.object(Processes, "wrap", wrap),
            mock.patch.multiple(dist, **dict.fromkeys(names, keep_own_part)),  # type: ignore[call-overload]
        ):
            yield
    finally:
        dist.destroy_process_group()


def measure(trainer: Trainer, steps: int) -> str:
    with contextlib.closing(trainer.run()) as run:  # type: ignore[type-var]
        lines = list(itertools.islice(run, WARM_UP, WARM_UP + steps))
    speed = statistics.median(line["tokens_per_second"] for line in lines) / trainer.processes.count
    mfu = "" if lines[0]["mfu"] is None else f", {statistics.median(line['mfu'] for line in lines):.1%} MFU"
    graphs = "with" if trainer.is_graphed else "without"
    return f"{speed:,.0f} tokens/s for each GPU{mfu}, {lines[-1]['peak_memory_gb']:.1f} GB, {graphs} CUDA graphs"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretraining", description=__doc__)
    parser.add_argument("config")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--as-one-of", type=int, default=1, metavar="N", help="processes under DDP")
    parser.add_argument("--fsdp", action="store_true", help="under FSDP2 instead")
    parser.add_argument("--timed-steps", type=int, default=20)
    args = parser.parse_intermixed_args(argv)
    keys = {key: parse_override(key, text) for key, text in (setting.split("=", 1) for setting in args.settings)}
    is_alone = args.as_one_of == 1 and not args.fsdp
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.nullcontext() if is_alone else as_first_of(args.as_one_of, args.fsdp),
    ):
        print(measure(Trainer(load_config(args.config, **keys, output=f"{folder}/run")), args.timed_steps))


if __name__ == "__main__":
    main()
