from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from benchmarks import worker
from benchmarks.tuning import Winners

triton = pytest.importorskip("triton")


def kernel(size):
    pass


def launch(winners, tried, size=1, blocks=(16, 32, 64)):
    """The block that a fresh autotuner picks. 32 is the fastest."""

    def bench(*args, config, **kwargs):
        tried.append(config)
        return [abs(config.kwargs["block"] - 32)]

    configs = [triton.Config({"block": block}) for block in blocks]
    tuner = triton.runtime.Autotuner(mock.Mock(fn=kernel), ["size"], configs, ["size"], None, None)
    tuner.cache_results, tuner._bench = True, bench
    tuner.check_disk_cache = lambda *args: winners.choose(tuner, *args)
    tuner.run(size)
    return tuner.best_config.kwargs["block"]


def test_each_key_is_tuned_once_and_none_is_lost(tmp_path):
    path, tried = tmp_path / "winners.json", []
    with ThreadPoolExecutor(4) as pool:
        blocks = list(pool.map(lambda size: launch(Winners(path, "H100"), tried, size), [1, 1, 2, 2, 1, 2]))
    assert blocks == [32] * 6 and len(tried) == 6


def test_winners_belong_to_one_setup_and_case(tmp_path):
    path, tried = tmp_path / "winners.json", []
    launch(Winners(path, "H100"), tried)
    launch(winners := Winners(path, "H200"), tried)
    winners.enter("long")
    assert not any(tuner.cache for tuner in winners.tuners)
    launch(winners, tried)
    assert len(tried) == 9
    with pytest.raises(ValueError, match="no candidate"):
        launch(winners, tried, blocks=(16, 64))


def test_the_peer_is_tuned_again_without_hoppers_products(tmp_path, monkeypatch):
    for name in ("import_ops", "lift_guard", "gc", "Winners.install"):
        monkeypatch.setattr(f"benchmarks.worker.{name}", mock.Mock())
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "H100")
    path, tried = tmp_path / "winners.json", []
    for side in 2 * ("peer", "peer-no-wgmma"):
        launch(worker.Worker(worker.Settings(side, "tune", [], "", "0.6.2", str(path), 1)).winners, tried)
    usual = f"H100, peer 0.6.2, Triton {triton.__version__}"
    assert list(Winners(path, "").read()) == [usual, f"{usual}, DISABLE_MMA_V3=1"] and len(tried) == 6


def test_a_kernel_is_compiled_again_without_hoppers_products(monkeypatch):
    from benchmarks import precompile

    monkeypatch.setattr(precompile, "triton", patched := mock.Mock())
    monkeypatch.setattr(precompile, "REQUESTS", {})
    monkeypatch.setattr(precompile.multiprocessing, "parent_process", lambda: None)
    monkeypatch.setenv("FLA_REPLAY", "1")
    precompile.record_requests()
    assert precompile.os.environ["FLA_REPLAY"] == "0"
    for env in ({}, {}, {"DISABLE_MMA_V3": "1"}):
        with mock.patch.dict("os.environ", env, clear=True):
            patched.JITFunction._do_compile(mock.Mock(cache_key="scan"), "key")
    assert len(precompile.REQUESTS) == 2


def test_a_run_that_only_compiles_stores_nothing(tmp_path):
    launch(Winners(tmp_path / "winners.json", "H100", store=False), [])
    assert not (tmp_path / "winners.json").exists()


def test_a_case_that_is_not_tuned_takes_the_first_candidate(tmp_path):
    winners, tried = Winners(tmp_path / "winners.json", "H100"), []
    winners.enter("generate", tune=False)
    assert launch(winners, tried) == 16 and not tried
