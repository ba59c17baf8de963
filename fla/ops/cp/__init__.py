"""Context parallelism: one row of tokens, shared out among the ranks of a group. See docs/context-parallelism.md."""

from fla.ops.cp.context import FLACPContext, build_cp_context

__all__ = ["FLACPContext", "build_cp_context"]
