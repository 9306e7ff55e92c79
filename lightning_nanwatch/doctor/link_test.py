"""The short test of the links that the ranks of a training run make."""

from functools import partial

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.doctor import link_probes
from lightning_nanwatch.doctor.verdicts import link_incident
from lightning_nanwatch.records.incident import Incident


def link_test(group: RankGroup) -> Incident | None:
    """Return an error if known values arrived changed, or a warning if the test could not run. This is collective."""
    test = partial(link_probes.short_test, group.device, group.rank, group.world_size)
    return group.agree("the links", test, link_incident)


def failed_link_test(group: RankGroup) -> Incident | None:
    """Return an incident only if known values arrived changed. This is collective."""
    found = None if group.is_alone else link_test(group)
    return found if found is not None and found.cause == "link" else None
