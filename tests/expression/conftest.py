from tests.api.conftest import _one_thread  # noqa: F401
