from tests.train.conftest import workplace  # noqa: F401
