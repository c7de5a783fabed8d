"""Keeping one copy of a value on each worker of a Dask cluster.

The value travels as a worker plugin, which the scheduler hands to every worker once, and to any
that starts later. Dask would move scattered data around, and lose it with the worker that held it.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import WorkerPlugin, get_worker

# joblib runs the tasks in the caller's process where the cluster has only one thread.
_AT_HOME: dict[str, Any] = {}


class _Holder(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, value: Any) -> None:
        self.value = value


@contextmanager
def on_every_worker(client: Any, value: Any) -> Iterator[str]:
    """Yield the name under which tasks can ``fetch`` the value."""
    name = f"memorable-{uuid.uuid4().hex}"
    client.register_plugin(_Holder(value), name=name)
    _AT_HOME[name] = value
    try:
        yield name
    finally:
        del _AT_HOME[name]
        client.unregister_worker_plugin(name)


def fetch(name: str) -> Any:
    """This process's copy."""
    return _AT_HOME[name] if name in _AT_HOME else get_worker().plugins[name].value
