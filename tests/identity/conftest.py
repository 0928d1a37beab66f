from tests.cluster.conftest import client, plugin_errors, quiet_workers, shared_client  # noqa: F401
