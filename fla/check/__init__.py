"""`python -m fla.check`, which compares every kernel with the reference on this machine."""

import sys

from fla import installation

if fault := installation.fault():  # Before the ops are imported, which may be another project's.
    sys.exit(f"error: {fault}")

from fla.check.machine import describe

__all__ = ["describe"]
