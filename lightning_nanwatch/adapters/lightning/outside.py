"""Reports an exception in a hook that runs before or after the loop, such as ``setup``, when there is no session."""

import socket
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from lightning_nanwatch.checks.exception.judge import Raised, exception
from lightning_nanwatch.comm.channel import Channel
from lightning_nanwatch.comm.transfers import abort_collectives
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.compat.distributed import default_store
from lightning_nanwatch.records.incident import Incident, NanWatchError
from lightning_nanwatch.reporting.message import render
from lightning_nanwatch.reporting.reporter import Reporter

_SECONDS = 2.0


def report_outside(error: Exception, reporter: Reporter, when: Incident, device: torch.device) -> None:
    """Call this on each rank that leaves on an exception, while the default process group still exists.

    Args:
        when: This gives the stage, the step and the epoch.
    """
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    with suppress(RuntimeError):  # The store may have gone with rank 0.
        channel = Channel(default_store("nanwatch/outside"), rank, world_size, lambda: None)
        if is_communication_error(error):
            return _point_to_cause(error, channel, reporter)
        own = Raised.of(error, "hook")
        channel.put(f"raised/{rank}", (own, {"rank": rank, "host": socket.gethostname(), "device": str(device)}))
        channel.wait(lambda: None not in channel.peek_ranks("raised"), _SECONDS)
        posts = {rank: each for rank, each in enumerate(channel.peek_ranks("raised")) if each is not None}
        if (len(posts) < world_size or own.known) and channel.store.add("reporter", 1) == 1:
            incident = exception({rank: raised for rank, (raised, _) in posts.items()}, world_size).redacted()
            devices = [place for _, place in posts.values()]
            incident = replace(incident, severity="error", world_size=world_size, devices=devices)
            incident = replace(incident, stage=when.stage, step=when.step, epoch=when.epoch)
            reporter.record(incident := replace(incident, message=render(incident)))
            channel.put("cause", incident)
        if len(posts) == world_size or channel.wait(lambda: channel.store.check(["cause"]), _SECONDS):
            _leave(channel, others_wait=len(posts) < world_size)


def _leave(channel: Channel, others_wait: bool) -> None:
    """Rank 0 hosts the store, so it frees the others from their collective and lets them read it before it goes."""
    channel.store.add("left", 1)
    if channel.rank == 0:
        if others_wait:
            abort_collectives()
            dist.destroy_process_group()
        channel.wait(lambda: channel.store.add("left", 0) >= channel.world_size, _SECONDS)


def _point_to_cause(error: Exception, channel: Channel, reporter: Reporter) -> None:
    """End this rank's traceback with the error that came first."""
    if (cause := channel.peek("cause")) is not None:
        error.args = (f"{error}\nNanWatch: this error is only an effect of {NanWatchError(cause)}", *error.args[1:])
        reporter.call_user(cause)
    channel.store.add("left", 1)
