"""The client's side of the conversation with the plugin."""

from typing import Any

from distributed import Client

from dask_sidr.cluster.commands import PROTOCOL
from dask_sidr.cluster.plugin import SidrPlugin
from dask_sidr.errors import SidrImportError, SidrRuntimeError


def install_plugin(client: Client) -> None:
    """Register the plugin, unless it is there, and check that it speaks this client's protocol."""
    try:
        client.register_plugin(SidrPlugin())
    except ImportError as error:
        raise SidrImportError(
            f"the scheduler at {client.scheduler.address} cannot import the plugin ({error}); "
            "install dask-sidr on the scheduler and on every worker."
        ) from error
    if (protocol := call(client, "protocol")) != PROTOCOL:
        raise SidrRuntimeError(
            f"the plugin at {client.scheduler.address} speaks protocol {protocol} and this client "
            f"{PROTOCOL}; install the same version of dask-sidr on both, and restart the scheduler."
        )


def call(client: Client, command: str, **arguments: Any) -> Any:
    """Send a command. None means that the job, the plugin or the connection has gone."""
    scheduler = client.scheduler
    if client.status != "running" or scheduler is None:
        return None
    try:
        return client.sync(scheduler.sidr, command=command, arguments=arguments)
    except (OSError, RuntimeError):
        if client.status == "running":
            raise
        return None
