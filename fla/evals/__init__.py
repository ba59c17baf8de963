"""Evaluations of trained models, each run as `python -m fla.evals.NAME`."""

from fla.requirements import require

require(__name__, "transformers", "accelerate")
