"""Evaluations of trained models, each run as `python -m fla.evals.NAME`."""
