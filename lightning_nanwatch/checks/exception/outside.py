"""Explains an exception that was raised before or after the loop, such as in ``setup`` or in the script itself."""

from collections.abc import Iterator

from lightning_nanwatch.checks.exception.judge import Raised, exception
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import is_communication_error
from lightning_nanwatch.records.finding import Finding


def explain_outside_loop(group: RankGroup, error: BaseException) -> Iterator[Finding]:
    """If every rank has raised, their own tracebacks say all that is known."""
    heartbeat = group.heartbeat
    is_an_effect = is_communication_error(error) or heartbeat.stop_incident is not None or heartbeat.peer_has_left
    has_met = not group.is_cut_off or heartbeat.over
    if group.world_size == 1 or not isinstance(error, Exception) or is_an_effect or not has_met:
        return
    raised = Raised.of(error, "hook" if group.progress.state == "running" else "script")
    everyone = group.gather_available("exception", raised)
    if len(everyone) < group.world_size or raised.known:
        is_reporter = group.is_cut_off or group.claim("exception")
        yield Finding(exception(everyone, group.world_size), is_duplicate=not is_reporter)
