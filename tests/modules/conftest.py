from tests.ops.conftest import poisoned_memory  # noqa: F401
