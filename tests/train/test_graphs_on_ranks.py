"""Graphs that hold collectives, on two real processes: over NCCL where there is a GPU."""

import dataclasses
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

from fla.train import Trainer, gradients
from tests.ranks import LENGTHY, as_own_host, on_ranks, with_ranks
from tests.train.common import finish, free_port, read_metrics, start, write_config
from tests.train.ranks import train
from tests.train.test_cp import join
from tests.train.test_fp8 import assert_close_to_bf16
from tests.train.test_graphs import RUNS, allow_graphs, assert_same_lines, with_own_mlp
from tests.train.test_parallel import srun

ROUNDING = 0.02  # As for two processes in bf16 without graphs


@on_ranks
def train_with_graphs(group, folder, config, mode, monkeypatch, stop=None):
    join(group, folder, monkeypatch, mode)
    allow_graphs(monkeypatch)
    monkeypatch.setattr(gradients, "BUCKET", 10_000)
    trainer = train(dataclasses.replace(config, cuda_graphs=True), stop)
    assert (trainer.processes.count, trainer.processes.sharded, trainer.is_graphed) == (2, mode == "fsdp", True)


@with_ranks(2)
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "name", ["kda", pytest.param("checkpointed", marks=pytest.mark.gpu), pytest.param("qwen", marks=LENGTHY)]
)
def test_two_processes_train_save_and_resume_as_one_without_graphs(group, name, mode):
    """The second one's last micro-batch is a filler, and their documents differ in number."""
    config = dataclasses.replace(RUNS[name], output="two")
    for stop in 3, None:
        train_with_graphs(group, folder=Path.cwd(), config=config, mode=mode, stop=stop)
    one = train(dataclasses.replace(config, output="one", cuda_graphs=False))
    assert_same_lines(read_metrics("two"), read_metrics(one.folder), ROUNDING)


@with_ranks(2)
@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_two_processes_train_in_fp8(group, mode):
    config = dataclasses.replace(RUNS["checkpointed"], precision="fp8", output="two")
    train_with_graphs(group, folder=Path.cwd(), config=config, mode=mode)
    assert_close_to_bf16(read_metrics("two"), config)


@on_ranks
def assert_reduces_during_the_backward_pass(group, folder, monkeypatch):
    join(group, folder, monkeypatch)
    allow_graphs(monkeypatch)
    monkeypatch.setattr(gradients, "BUCKET", 10_000)
    events, write, reduce = [], gradients.write_all, dist.all_reduce

    def note(x, async_op=False):
        events.extend([x] * async_op)
        return reduce(x, async_op=async_op)

    monkeypatch.setattr(gradients, "write_all", lambda *args: events.append("found") or write(*args))
    monkeypatch.setattr(dist, "all_reduce", note)
    trainer = Trainer(dataclasses.replace(RUNS["kda"], steps=1, cuda_graphs=True))
    for _ in trainer.run():
        wholes = [bucket.whole for bucket in trainer._passes._graphs._gradients._buckets]
    last = events[-2 * len(wholes) :]
    assert len(wholes) > 4 and [id(x) for x in events if not isinstance(x, str)] == list(map(id, wholes))
    assert last[1] is wholes[0] and isinstance(last[-2], str)


@with_ranks(2)
def test_the_buckets_are_sent_once_a_step_in_order_during_the_backward_pass(group):
    assert_reduces_during_the_backward_pass(group, folder=Path.cwd())


@on_ranks
def assert_all_fall_back(group, folder, mode, habit, monkeypatch):
    join(group, folder, monkeypatch, mode)
    allow_graphs(monkeypatch)
    trainer, lines = with_own_mlp(habit, steps=4), []
    for line in trainer.run():
        lines.append(line)
        if line["step"] == 2 and group.rank() == 1 and habit is None:
            assert trainer.is_graphed
            trainer.model.model.layers[0].register_forward_hook(lambda *_: None)
    assert not trainer.is_graphed
    assert_same_lines(lines, list(with_own_mlp(habit, steps=4, cuda_graphs=False).run()), ROUNDING)


@with_ranks(2)
@pytest.mark.parametrize(("mode", "habit"), [("ddp", None), ("ddp", "buffer"), ("fsdp", None), ("fsdp", "attribute")])
def test_all_processes_go_on_without_graphs_if_one_must(group, mode, habit):
    assert_all_fall_back(group, folder=Path.cwd(), mode=mode, habit=habit)


def start_two(monkeypatch, mode, *arguments):
    port, tasks = str(free_port()), []
    for rank in (0, 1):
        with monkeypatch.context() as patch:
            launched = srun(rank, MASTER_PORT=port, ACCELERATE_USE_FSDP=str(mode == "FSDP2")) | as_own_host(rank)
            for name, value in launched.items():
                patch.setenv(name, value)
            tasks.append(start(*arguments, gpu=True))
    return tasks


STALLING = """
import datetime, sys, time, torch
from fla.train import Trainer, graphs, load_config

for line in (trainer := Trainer(load_config(sys.argv[1], cuda_graphs=True))).run():
    if line["step"] == 4:
        torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
        if trainer.processes.index:
            graphs.GraphRunner.prepare = lambda *_: time.sleep(1000)
"""


@pytest.mark.gpu
def test_waiting_within_a_graph_times_out(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")
    waiting, stalled = start_two(monkeypatch, "DDP", "-c", STALLING, write_config(RUNS["kda"], "run.yaml"))
    try:
        assert "collective operation timeout" in finish(waiting, -signal.SIGABRT)
    finally:
        stalled.kill()
        stalled.communicate()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["DDP", "FSDP2"])
def test_the_command_ends_by_itself_over_nccl(monkeypatch, mode):
    config = dataclasses.replace(RUNS["kda"], save_every=1, output="two")
    tasks = start_two(monkeypatch, mode, "-m", "fla.train", write_config(config, "run.yaml"), "cuda_graphs=true")
    assert f"processes: 2 ({mode}), with CUDA graphs" in "".join(map(finish, tasks))
    assert_same_lines(read_metrics("two"), list(Trainer(dataclasses.replace(config, output="one")).run()), ROUNDING)
