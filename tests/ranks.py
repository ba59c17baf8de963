"""Run a test's body on real ranks over gloo or, where there is a GPU, over NCCL on that one GPU."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import re
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import filelock
import pytest
import torch
import torch.distributed as dist

from fla.ops.cp import build_cp_context
from fla.runtime import replay
from tests import replay_stand_in
from tests.ops.cases import DEVICE
from tests.ops.conftest import choose_kernels

ROOT, ON_GPU = Path(__file__).parents[1], torch.cuda.is_available()
PATIENCE = 900  # Seconds, which must cover compiling the kernels
LENGTHY = [] if ON_GPU else [pytest.mark.slow]  # The marks of a case that runs the kernels
BACKEND = "inductor" if ON_GPU else "aot_eager"

# The offsets of T tokens, of which each rank holds L
DOCUMENTS = {
    "one across all ranks": lambda L, T: [0, T],
    "ending on a seam": lambda L, T: [0, L, T],
    "ending one token after a seam": lambda L, T: [0, L + 1, T],
    "starting one token before a seam": lambda L, T: [0, L - 1, T],
    "empty ones": lambda L, T: [0, 0, 5, 5, L - 2, L - 2, T - 3, T, T],
    "empty on a seam": lambda L, T: [0, 7, L, L, L + 9, T],
}


def on_ranks(body):
    """Each rank runs the test, with its process group as `group` and a `monkeypatch` of its own."""

    @functools.wraps(body)
    def test(group, monkeypatch=None, **arguments):
        group(body.__module__, body.__name__, arguments)

    return test


def with_ranks(*sizes):
    return pytest.mark.parametrize("group", sizes, indirect=True, ids="{} ranks".format)


class Ranks:
    """They start again for a test that needs more of them, and after a failure, which may leave some waiting."""

    def __init__(self, kernels, record):
        self.settings, self.processes, self.pipes = (kernels, record), [], []

    def start(self, world):
        # A fork spares each its imports, but cannot use CUDA if one of those has looked for it.
        context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
        context.set_forkserver_preload(["fla.train", "torch._dynamo", "triton", "pytest"])
        self.folder = tempfile.TemporaryDirectory()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
            for rank in range(world):
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(rank, world, theirs, self.folder.name, *self.settings))
                process.start()
                theirs.close()
                self.processes.append(process)
                self.pipes.append(ours)

    def run(self, size, *call):
        if len(self.processes) < size:
            self.stop()
            self.start(size)
        waiting = self.pipes[:size]
        for pipe in waiting:
            pipe.send((size, *call))
        try:
            while waiting:
                ready = wait(waiting, PATIENCE)
                assert ready, f"{len(waiting)} of {size} ranks hang"
                waiting.remove(ready[0])
                if failure := ready[0].recv():
                    pytest.fail(f"on rank {self.pipes.index(ready[0])}:\n{failure}", pytrace=False)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []


def as_own_host(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over the loopback."""
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": one_gpu}


def share_the_gpu(folder, rank):
    """The ranks compile in turns, so that all but the first find a kernel in Triton's cache."""
    import triton.compiler

    triton.compiler.compile = filelock.FileLock(f"{folder}/compiling")(triton.compiler.compile)
    os.environ.update(as_own_host(rank))
    torch.cuda.init()  # A device mesh would otherwise choose a GPU for each rank.


def serve(rank, world, pipe, folder, kernels, record):
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(not ON_GPU)  # New tensors then start as NaN.
    if ON_GPU:
        share_the_gpu(folder, rank)
    store = dist.FileStore(f"{folder}/store", world)
    dist.init_process_group("cpu:gloo,cuda:nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=world)
    groups = {size: dist.new_group(list(range(size))) for size in range(1, world + 1)}
    while True:
        size, module, name, arguments = pipe.recv()
        try:
            body = inspect.unwrap(getattr(importlib.import_module(module), name))
            with pytest.MonkeyPatch.context() as patch:
                replay.forget_recordings()
                if kernels:
                    choose_kernels(kernels, patch)
                if record:
                    replay_stand_in.install(patch)
                    patch.setattr(replay, "History", functools.partial(replay.History, seen=True))
                asked = {"monkeypatch": patch} if "monkeypatch" in inspect.signature(body).parameters else {}
                body(group=groups[size], **arguments, **asked)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def context_of(group, documents, length, conv_size=None):
    """The context for `length` tokens on each rank, and the offsets of all the tokens."""
    offsets = DOCUMENTS[documents](length, length * group.size())
    offsets = torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    return build_cp_context(offsets, group, conv_size), offsets


def example(name):
    """The function that docs/context-parallelism.md defines."""
    names, page = {}, (ROOT / "docs" / "context-parallelism.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"def {name}(" in block)
    exec(code, names)
    return names[name]


def share(x, group):
    return x.chunk(group.size(), dim=1)[group.rank()]


def joined(group, found, tokens):
    """The results of one process, from each rank's. Those named in `tokens` lie side by side, and the rest add up."""
    parts = [None] * group.size()
    dist.all_gather_object(parts, {name: y.detach().cpu() for name, y in found.items()}, group)
    columns = {name: [part[name].to(DEVICE) for part in parts] for name in found}
    return {name: torch.cat(ys, dim=1) if name in tokens else sum(ys) for name, ys in columns.items()}


@contextlib.contextmanager
def collectives():
    """Gives a list that takes the bytes which this rank sends into each collective."""
    sent = []

    def counting(collective):
        return lambda result, x, **options: sent.append(x.nbytes) or collective(result, x, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in "all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor":
            if hasattr(dist, name):
                patch.setattr(dist, name, counting(getattr(dist, name)))
        yield sent
