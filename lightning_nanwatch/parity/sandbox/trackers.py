"""Puts the well-known trackers offline, and refuses Python's connections so that no other tracker is reached."""

import errno
import os
import socket
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

from lightning_nanwatch.utils.imports import arguments_of, intercept, when_imported


def offline_variables(folder: str, keeps_hub: bool) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": f"file://{folder}/mlruns",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    } | ({} if keeps_hub else {"HF_HUB_OFFLINE": "1"})


def keep_offline() -> None:
    """A script's own arguments would override those variables."""
    local = os.environ["MLFLOW_TRACKING_URI"]

    def disabled(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"mode": "disabled"})

    def local_client(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(**arguments_of(original, *args, **kwargs) | {"tracking_uri": local, "registry_uri": local})

    def of_wandb(wandb: Any) -> None:
        intercept(wandb, "init", disabled)
        vars(wandb)["login"] = lambda *_, **__: True

    def of_mlflow(mlflow: Any) -> None:
        mlflow.set_tracking_uri(local)
        intercept(mlflow, "set_tracking_uri", lambda original, *_, **__: original(local))
        intercept(mlflow.MlflowClient, "__init__", local_client)

    when_imported("wandb", of_wandb)
    when_imported("mlflow", of_mlflow)


def refuse_connections(allowed: Collection[str], own_port: int, on_refusal: Callable[[str], None]) -> None:
    """The ranks talk to each other from C++, which this leaves alone."""
    latest = threading.local()  # A connection is made to an address, just after its name has been looked up.

    def try_port(original: Callable[..., int], *args: Any) -> int:
        """Launchers ask in this way whether a port is free."""
        try:
            return original(*args)
        except PermissionError:
            return errno.ECONNREFUSED

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.getaddrinfo":
            latest.place = arguments[0], str(arguments[1])
        elif event in ("socket.connect", "socket.sendto") and arguments[0].family in (socket.AF_INET, socket.AF_INET6):
            address, port = arguments[1][:2]
            name, named_port = getattr(latest, "place", (None, None))
            host = name if named_port == str(port) else address
            if not (port == own_port or host in allowed or address in allowed):
                if sys._getframe(1).f_code is not try_port.__code__:
                    on_refusal(f"{host}:{port}")
                raise PermissionError(f"nanwatch parity lets nothing reach {host}, unless --allow-host names it")

    intercept(socket.socket, "connect_ex", try_port)
    sys.addaudithook(audit)
