"""Starting a Ray on this machine that talks to nothing outside it.

Ray has no public switch for this, so two of its private names are set while it starts. That is
why pyproject.toml gives Ray an upper bound. A test watches every socket of such a run.
"""

import os
from contextlib import ExitStack

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OBJECT_STORE_BYTES = 2**30


def start_local_ray(n_cpus: int) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    with ExitStack() as restore:
        for name, value in _ENVIRONMENT.items():
            restore.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        # Unless it is told that this is no cluster, Ray finds its address by a route to a public
        # DNS server. Its own processes read that from the environment, and this one from here.
        _set_attribute(restore, ray_constants, "ENABLE_RAY_CLUSTER", False)
        # Its API server asks cloud metadata services where it runs, even with the dashboard and
        # usage reports off.
        _set_attribute(restore, Node, "start_api_server", lambda *_, **__: None)
        ray.init(
            "local",
            num_cpus=n_cpus,
            resources={"TPU": 0},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level="error",
            log_to_driver=False,
        )


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _set_attribute(restore: ExitStack, owner: object, name: str, value: object) -> None:
    """Raises, and so starts nothing, if this version of Ray lacks the name."""
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
