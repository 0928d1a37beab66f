"""Connects a command to a running cluster, or starts a local one."""

import logging

from distributed import Client

from dask_sidr.errors import SidrOSError
from dask_sidr.io.remote.secrets import redacted, without_credentials

_CONNECT_SECONDS = 10


class _Client(Client):
    """A Dask client that closes itself if it cannot connect.

    Dask leaves that to the garbage collector, which deadlocks if another client is starting.
    """

    def start(self, **kwargs: object) -> None:
        """Connect to the scheduler, and close the client if that fails."""
        try:
            super().start(**kwargs)
        except Exception:
            self.close()
            raise


def connect(address: str) -> Client:
    """Return a new client of the scheduler at an address, or raise if none answers there."""
    try:
        return _Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SidrOSError(
            f"cannot reach a scheduler at {without_credentials(address)!r} "
            f"({redacted(str(error), address, {})}); pass the address that it printed at "
            "start-up, as in tcp://127.0.0.1:8786."
        ) from error


def local_client(workers: int | None) -> Client:
    """Return a client of dask_sidr's own local cluster, which is started here and closed at exit.

    It has ``workers`` workers of one thread or, for None, one worker with a thread for each core.
    """
    from dask_sidr.cluster.client.embedded import embedded_client

    # The workers share this terminal, and a task's failure is shown once, as the job's.
    logging.getLogger("distributed.worker").setLevel(logging.CRITICAL)
    return embedded_client(workers)
