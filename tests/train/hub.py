"""A stand-in for the hub: each commit of lab/books is a local folder, which the real `datasets` reads."""

import functools
import types

import huggingface_hub
import pytest


def serve(monkeypatch, **revisions):
    """Returns the commit of each revision, to change. `main` is the default one."""
    datasets = pytest.importorskip("datasets")

    def info(name, revision=None, **options):
        return types.SimpleNamespace(sha=revisions.get(revision or "main", revision))

    def load(function, path, revision, **options):
        assert path == "lab/books"
        assert options.get("streaming") or function.__name__ == "load_dataset_builder"
        return function(revision, **options)

    monkeypatch.setattr(huggingface_hub, "dataset_info", info)
    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, functools.partial(load, getattr(datasets, name)))
    return revisions
