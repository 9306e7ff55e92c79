"""The short test of the links, as the ranks of a training run make it."""

from functools import partial

from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.doctor import link_probes
from lightning_nanwatch.doctor.verdicts import link_incident
from lightning_nanwatch.records.incident import Incident


def link_test(run: Run) -> Incident | None:
    """Collective. An error if known values arrived changed, and a warning if the test could not run."""
    return run.agree("the links", partial(link_probes.short_test, run.device, run.rank, run.world_size), link_incident)


def failed_link_test(run: Run) -> Incident | None:
    """Collective. The incident, only if known values arrived changed."""
    found = None if run.is_alone else link_test(run)
    return found if found is not None and found.cause == "link" else None
