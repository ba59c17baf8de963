"""Two real processes over gloo, against one."""

import dataclasses
import json
import os
import time
from pathlib import Path

import filelock
import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fla.train import Trainer
from fla.train.parallel import launcher_variables
from tests.train import ranks
from tests.train.common import (
    HYBRID,
    MODEL_TYPES,
    ROOT,
    column,
    finish,
    foreign_config,
    free_port,
    read_metrics,
    small_config,
    start,
    write_config,
    write_corpus,
    write_documents,
)

LAUNCH = ("-m", "accelerate.commands.launch")


def launch_ranks(folder):
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("ACCELERATE_USE_CPU", "true")
        PartialState._reset_state()
        write_corpus(folder)
        for count in (64, 15):  # And one to hold out.
            write_documents(f"samples-{count}.jsonl", [f"{number:07}" for number in range(count + 1)])
        ranks.train(ranks.MOVED, stop=2)
        ranks.train(small_config(output="parent"))
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        finish(start(*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "tests.train.ranks"))


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The folder in which two processes ran ranks.py, and what each found. pytest's workers share one launch."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            launch_ranks(folder)
    found = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert column(found, "world") == [2, 2]
    assert column(found, "sharded") == [{"ddp": [False], "fsdp": [True]}] * 2
    return folder, found


def assert_close(folder, expected, tolerance=1e-4):
    for line, one in zip(read_metrics(folder), read_metrics(expected), strict=True):
        assert line == pytest.approx(one, rel=tolerance)
        assert line["learning_rate"] == one["learning_rate"]


@pytest.mark.parametrize("name", ranks.RUNS)
def test_two_processes_match_one(launched, on_cpu, name):
    one = ranks.train(ranks.RUNS[name])
    for mode in ("ddp", "fsdp"):
        folder = launched[0] / f"{mode}-{name}"
        assert_close(folder, one.folder, {"bf16": 0.02, "muon": 2e-3}.get(name, 1e-4))  # Muon works in bf16.
        model = AutoModelForCausalLM.from_pretrained(folder / "final")
        assert model.config.architectures == [type(one.model).__name__]
        if name != "bf16":
            torch.testing.assert_close(model.state_dict(), one.model.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["qwen", "muon"])
def test_a_sharded_run_resumes_as_an_unbroken_one(launched, name):
    assert_close(launched[0] / f"resumed-{name}", launched[0] / f"fsdp-{name}", 1e-6)


@pytest.mark.parametrize("name", ranks.DEEP)
def test_fsdp_draws_the_weights_of_one_process_and_never_holds_them_all(launched, on_cpu, name):
    share, digest = ranks.most_whole_at_once(ranks.DEEP[name])
    assert share >= 1
    for share, found in (rank["whole at once"][name] for rank in launched[1]):
        assert (share < 0.25, found) == (True, digest)


def test_the_timeout_reaches_the_process_group(launched):
    assert column(launched[1], "timeout") == [45 * 60] * 2


def test_a_process_waits_for_the_folder_to_appear(launched):
    refusal = "every node must see late-inf/metrics.jsonl; share the output folder"
    assert column(launched[1], "late folder") == [[1, refusal]] * 2


def test_every_process_starts_from_the_weights_of_init_from(launched, on_cpu):
    one = ranks.train(dataclasses.replace(ranks.CONTINUED, init_from=str(launched[0] / "parent/final")))
    for mode in ("ddp", "fsdp"):
        assert_close(launched[0] / f"{mode}-continued", one.folder)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_processes_that_hold_other_weights_take_those_of_the_first(launched, mode):
    assert column(launched[1], f"{mode} starts from") == [[1], [1]]


def test_ddp_does_not_outlive_its_run(launched):
    assert column(launched[1], "ddp wrappers left") == [0, 0]


def test_fsdp_rounds_nothing_that_ddp_does_not(launched):
    assert_close(launched[0] / "fsdp-bf16", launched[0] / "ddp-bf16", 1e-6)


@pytest.mark.parametrize(
    ("name", "halved", "exact"),
    [
        ("bf16", ["q_proj.weight", "o_proj.weight", "down_proj.weight"], ["A_log", "dt_bias", "conv1d.weight"]),
        ("qwen", ["in_proj_qkv.weight", "up_proj.weight"], ["A_log", "dt_bias", "norm.weight"]),
        ("experts", ["experts.gate_up_proj"], ["A_log", "mlp.gate.weight"]),
    ],
)
def test_fsdp_gathers_the_matrices_in_bf16_and_keeps_the_gates_and_the_reduction(launched, name, halved, exact):
    found = launched[1][0]["dtypes"][name]
    for endings, dtype in ((halved, "torch.bfloat16"), (exact, "torch.float32")):
        for ending in endings:
            assert {own for key, own in found.items() if key.endswith(ending)} == {dtype}, ending
    assert set(found["reduced"]) == {"torch.float32"}


@pytest.mark.parametrize(("name", "tolerance"), [("qwen", 1e-4), ("muon", 2e-3)])
def test_a_run_moves_between_replicas_and_shards(launched, name, tolerance):
    assert_close(launched[0] / f"replicated-{name}", launched[0] / f"ddp-{name}", tolerance)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["hybrid", "experts"])
def test_each_process_writes_half_of_a_checkpoint_that_transformers_loads(launched, mode, name):
    (checkpoint,) = (folder := launched[0] / f"{mode}-{name}").glob("checkpoints/*")
    loaded, final = (AutoModelForCausalLM.from_pretrained(path) for path in (checkpoint, folder / "final"))
    torch.testing.assert_close(loaded.state_dict(), final.state_dict(), rtol=0, atol=0)
    count = final.num_parameters()
    for pattern, total in (("model-*.safetensors", count), ("optimizer/*", 2 * count)):
        sizes = [sum(map(torch.numel, load_file(path).values())) for path in checkpoint.glob(pattern)]
        assert sizes == pytest.approx([total / 2] * 2, rel=0.02)


def test_a_save_that_fails_on_one_process_stops_all_and_costs_no_checkpoint(launched):
    (error, step), other = column(launched[1], "failed save")
    assert "full/checkpoints/step-00000004 could not be written: No space" in error
    assert step in (5, 6) and other == [error, step]
    assert os.listdir(launched[0] / "full/checkpoints") == ["step-00000002"]


def test_shards_fork_a_checkpoint_of_ddp(launched, on_cpu):
    expected = read_metrics(ranks.train(ranks.MOVED).folder)[4:]
    assert read_metrics(launched[0] / "forked") == [pytest.approx(line, rel=1e-4) for line in expected]


@pytest.mark.slow
def test_four_processes_shard_in_pairs_and_resume_in_other_shards(on_cpu, monkeypatch):
    config = small_config(HYBRID, schedule="wsd", warmup_steps=1, decay_steps=0, eval_every=2, output="out")
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        for count, keys in ((4, ["steps=2", "shard_size=2"]), (3, [])):
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-port", free_port()]
            finish(start(*launcher, "-m", "fla.train", write_config(config), *keys))
    assert_close("out", ranks.train(dataclasses.replace(config, output="one")).folder)
    assert len(os.listdir("out/checkpoints/step-00000002/optimizer")) == 4


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_sharded_save_loses_no_checkpoint(on_cpu, monkeypatch):
    config, port, tasks = small_config(steps=12, save_every=1, keep_checkpoints=1, output="out"), str(free_port()), []
    for rank in (0, 1):
        with monkeypatch.context() as patch:
            for name, value in srun(rank, MASTER_PORT=port, ACCELERATE_USE_FSDP="true").items():
                patch.setenv(name, value)
            tasks.append(start("-m", "fla.train", write_config(config, f"{rank}.yaml")))
    while not Path("out/checkpoints/step-00000004.partial/optimizer").exists() and tasks[0].poll() is None:
        time.sleep(0.001)
    for task in reversed(tasks):
        task.kill()
    for task in tasks:
        task.communicate()
    trainer = Trainer(config)
    assert 3 <= trainer.step < 12
    list(trainer.run())
    assert_close("out", ranks.train(dataclasses.replace(config, output="one")).folder)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_fsdp_starts_a_model_with_a_table_of_positions_without_the_probes_gradients(on_cpu, monkeypatch, precision):
    config = foreign_config("gpt2", steps=2, precision=precision, gradient_checkpointing=True)
    plain = ranks.train(config)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    (sharded := ranks.train(config)).processes.leave()
    assert_close(sharded.folder, plain.folder)


def test_shard_size_must_fit_the_launch(on_cpu, monkeypatch):
    with pytest.raises(ValueError, match="shard_size is for FSDP2"):
        Trainer(small_config(shard_size=2))
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match=r"shard_size \(2\) must divide the number of processes \(1\)"):
        Trainer(small_config(shard_size=2))
    torch.distributed.destroy_process_group()


def test_a_run_moves_between_one_process_ddp_and_fsdp(launched, on_cpu):
    folder, found = launched
    assert [(rank["moved to ddp"], rank["moved to fsdp"]) for rank in found] == [([2, 4], [4, 6])] * 2
    assert ranks.train(dataclasses.replace(ranks.MOVED, output=str(folder / "moved"))).step == 9
    assert_close(folder / "moved", ranks.train(ranks.MOVED).folder)
    assert all("seed was 0 and is now 1" in rank["refusal"] for rank in found)


@pytest.mark.parametrize(("count", "steps"), [(64, 16), (15, 3)])
def test_each_sample_appears_once_an_epoch(launched, count, steps):
    first, second = (rank["samples"][str(count)] for rank in launched[1])
    assert first["steps"] == second["steps"] == steps
    assert len(first["seen"]) - len(second["seen"]) == (0 if count == 64 else 3)
    assert sorted(first["seen"] + second["seen"] + first["held_out"]) == list(range(count + 1))


def test_fsdp_trains_a_model_cast_to_bf16(launched, on_cpu):
    expected = ranks.losses_cast_to_bf16()
    assert expected[2] < expected[0] - 1
    assert launched[1][0]["cast"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_model_from_the_meta_device_starts_as_a_plain_one(launched, on_cpu, model_type):
    torch.manual_seed(0)
    plain = ranks.initial_weights(model_type, meta=False)
    for found in (ranks.initial_weights(model_type, meta=True), launched[1][0]["meta"][model_type]):
        assert found.keys() == plain.keys()
        for name, (mean, spread) in plain.items():
            assert found[name] == pytest.approx([mean, spread], abs=0.4 * spread), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp", "ddp-multinode", "fsdp-multinode"])
def test_the_accelerate_files_launch_a_run(on_cpu, monkeypatch, name):
    """A node is a launcher and a token cache of its own."""
    ranks.train(small_config(output="parent"))
    config, nodes, processes = ranks.CONTINUED, 2 if "multinode" in name else 1, []
    launcher = [*LAUNCH, "--config_file", ROOT / f"configs/accelerate/{name}.yaml", "--num_processes", 2]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    write_config(config)
    for node in range(nodes):
        monkeypatch.setenv("FLA_CACHE", f"cache-{node}")
        processes.append(start(*launcher, "--machine_rank", node, "-m", "fla.train", "run.yaml"))
    printed = "".join(map(finish, processes))
    assert printed.count(f"processes: 2 ({'FSDP2' if 'fsdp' in name else 'DDP'})") == printed.count("sample:") == 1
    assert_close("runs/kda-1", ranks.train(config).folder)


@pytest.mark.slow
def test_the_command_shares_sequences_between_two_processes(on_cpu):
    config = small_config(HYBRID)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port", free_port()]
    printed = finish(start(*launcher, "-m", "fla.train", write_config(config), "context_parallel=2"))
    assert "processes: 2 (DDP), 2 to a sequence" in printed
    assert_close("runs/kda-1", ranks.train(config).folder)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fsdp_runs_the_kernels_on_a_gpu(compiled):
    config = small_config(HYBRID | {"impl": "fused"}, precision=None, steps=10, save_every=4, compile=compiled)
    launcher = [*LAUNCH, "--config_file", ROOT / "configs/accelerate/fsdp.yaml", "--num_processes", 1]
    command = [*launcher, "--main_process_port", free_port(), "-m", "fla.train", write_config(config)]
    assert "impl: fused, precision: bf16, processes: 1 (FSDP2)" in finish(start(*command, gpu=True))
    plain = Trainer(dataclasses.replace(config, compile=False))
    assert column(read_metrics("runs/kda-1"), "loss") == pytest.approx(column(plain.run(), "loss"), rel=0.02)
    assert load_file(Path("runs/kda-1/final/model.safetensors")).keys() == plain.model.state_dict().keys()


def srun(rank, **more):
    counts = dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"], "2")
    return counts | dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(rank)) | more


def test_the_variables_of_srun_and_mpirun_become_torchruns():
    joined = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    mpirun = {f"OMPI_COMM_WORLD_{x}{name}": n for x in ("", "LOCAL_") for name, n in (("SIZE", "2"), ("RANK", "1"))}
    assert launcher_variables(srun(1)) == launcher_variables(srun(0) | mpirun) == joined
    batch_script = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    for alone in ({}, batch_script, srun(0, SLURM_PTY_PORT="1"), srun(1, WORLD_SIZE="1"), srun(1, LOCAL_RANK="0")):
        assert launcher_variables(alone) == {}
    apart = srun(1, SLURM_STEP_TASKS_PER_NODE="1(x2)", SLURM_LOCALID="0")
    with pytest.raises(ValueError, match="set MASTER_ADDR"):
        launcher_variables(apart)
    assert launcher_variables(apart | {"MASTER_ADDR": "a"}) == joined | {"LOCAL_RANK": "0", "MASTER_ADDR": "a"}
    with pytest.raises(ValueError, match="WORLD_SIZE is 2, but LOCAL_RANK is not set"):
        launcher_variables({"WORLD_SIZE": "2", "RANK": "1"})


@pytest.mark.slow
def test_the_tasks_of_srun_train_together(on_cpu, monkeypatch):
    expected, port = column(Trainer(small_config()).run(), "loss"), str(free_port())
    command, tasks = ("-m", "fla.train", write_config(small_config(output="out"))), []
    for rank in (0, 1):
        with monkeypatch.context() as patch:
            for name, value in srun(rank, MASTER_PORT=port).items():
                patch.setenv(name, value)
            tasks.append(start(*command))
    assert ["processes: 2 (DDP)" in finish(task) for task in tasks] == [True, False]
    assert column(read_metrics("out"), "loss") == pytest.approx(expected, rel=1e-4)
