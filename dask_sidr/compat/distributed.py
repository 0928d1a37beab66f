"""The undocumented names of distributed's client and local cluster, and of their threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from distributed import Worker

from dask_sidr.compat import need, need_attribute, needed_function

# By the time of atexit, Python has shut down the thread pools that a scheduler needs.
before_threads_exit = needed_function("threading:_register_atexit")


def machine_size() -> tuple[int, int]:
    """The cores and the bytes of memory that this process may use."""
    return need("dask.system:CPU_COUNT"), need("distributed.system:MEMORY_LIMIT")


def all_clients() -> Any:
    return need("distributed:Client._instances")


def done_callback() -> Any:
    """A coroutine that waits for a future on its client's loop, and passes it to a function."""
    return need("distributed.client:done_callback")


def name_in_process_host(host: str) -> None:
    """Choose the host in ``inproc://`` addresses, unless Dask has already chosen one.

    Dask would look for a route to the internet, and warn on a machine that has none.
    """
    manager = need("distributed.comm.inproc:global_manager")
    manager._ip = need_attribute(manager, "_ip") or host


def close_web_port(worker: Worker) -> None:
    """Stop the web server that every worker starts. Call it on the worker's event loop."""
    need_attribute(worker, "http_server").stop()


def keep_folder_at_exit(server: Any) -> None:
    with suppress(AttributeError):
        server._workdir._finalizer.detach()


def renew_thread_pools() -> None:
    """Dask's global pools count on threads that a fork does not copy."""
    ThreadPoolExecutor.__init__(need("distributed.utils:_offload_executor"), 1, "Dask-Offload")
    need("dask.threaded").default_pool = None


deserialize_bytes = needed_function("distributed.protocol:deserialize_bytes")
format_dashboard_link = needed_function("distributed.utils:format_dashboard_link")
