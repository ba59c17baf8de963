import re

import pytest
from accelerate import PartialState

from benchmarks import pretraining
from tests.train.common import small_config, write_config, write_corpus


@pytest.mark.parametrize("flags", [[], ["--as-one-of", "8"], ["--as-one-of", "8", "--fsdp"]], ids=" ".join)
def test_it_gives_the_speed_of_one_process(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    write_corpus(tmp_path)
    PartialState._reset_state()
    pretraining.main([write_config(small_config(steps=9)), "batch_size=8", "--timed-steps", "2", *flags])
    PartialState._reset_state()
    assert re.fullmatch(r"[1-9][\d,]* tokens/s for each GPU.* GB, without CUDA graphs\n", capsys.readouterr().out)
