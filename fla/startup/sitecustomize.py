"""Python runs this as it starts, because `python -m fla.run` puts this folder on PYTHONPATH.

That may be any Python on the machine, so the folder holds nothing else, and this imports fla only after transformers.
"""

import importlib.util
import logging
import os
import sys
import warnings
from types import ModuleType

FOLDER = os.path.dirname(os.path.abspath(__file__))


def after_transformers(_: ModuleType) -> None:
    spec = importlib.util.find_spec("fla")
    # flash-linear-attention has the same name, but no such folder.
    if spec and spec.origin and os.path.isdir(os.path.join(os.path.dirname(spec.origin), "startup")):
        import fla  # noqa: F401
    else:
        warnings.warn(f"fla.run patches no model in {sys.executable}, which lacks fla-delta", stacklevel=1)


def after_fla(fla: ModuleType) -> None:
    """A hook of its own, since transformers may be imported halfway through fla's import."""
    if "patch_on_load" in vars(fla):
        fla.patch_on_load()
        logger, handler = logging.getLogger(fla.patch_on_load.__module__), logging.StreamHandler()
        handler.setFormatter(logging.Formatter("fla.run: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


if importlib.util.find_spec("wrapt"):  # An environment without it has no fla-delta.
    import wrapt

    wrapt.register_post_import_hook(after_transformers, "transformers")
    wrapt.register_post_import_hook(after_fla, "fla")

# Make way for the sitecustomize that this one hides. If there is none, Python ignores the ImportError.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
del sys.modules["sitecustomize"]
import sitecustomize  # noqa: E402, F401
