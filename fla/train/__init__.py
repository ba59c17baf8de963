"""Pretraining: `python -m fla.train`, or `accelerate launch -m fla.train`."""

from fla.requirements import require

require(__name__, "transformers", "accelerate")

from fla.train.config import TrainConfig, load_config
from fla.train.loop import Trainer

__all__ = ["TrainConfig", "Trainer", "load_config"]
