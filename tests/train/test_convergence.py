import numpy as np
import pytest

from fla.train import Trainer
from tests.train.common import small_config


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["kda", "gated_deltanet"])
def test_the_kernels_train_as_the_reference_does(model_type):
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 64, "intermediate_size": 384}
    curves, held_out = {}, {}
    for impl in ("fused", "reference"):
        model = sizes | {"model_type": model_type, "expand_v": 1, "impl": impl}
        config = small_config(
            model, data=None, precision=None, steps=150, seq_len=256, batch_size=32, learning_rate=2e-3
        )
        trainer = Trainer(config)
        assert (trainer.impl, trainer.processes.precision) == (impl, "bf16")
        lines = list(trainer.run())
        curves[impl] = np.reshape([line["loss"] for line in lines], (-1, 25)).mean(axis=1)
        held_out[impl] = lines[-1]["eval_loss"]
    print(model_type, curves, held_out)
    assert held_out["fused"] < 2.5
    assert held_out["fused"] == pytest.approx(held_out["reference"], rel=0.02)
    np.testing.assert_allclose(curves["fused"], curves["reference"], rtol=0.02)
