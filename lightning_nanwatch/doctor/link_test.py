"""The short test of the links, as the ranks of a training run make it."""

from functools import partial

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.doctor import link_probes
from lightning_nanwatch.doctor.verdicts import link_incident
from lightning_nanwatch.records.incident import Incident


def link_test(group: RankGroup) -> Incident | None:
    """Collective. An error if known values arrived changed, and a warning if the test could not run."""
    return group.agree(
        "the links", partial(link_probes.short_test, group.device, group.rank, group.world_size), link_incident
    )


def failed_link_test(group: RankGroup) -> Incident | None:
    """Collective. The incident, only if known values arrived changed."""
    found = None if group.is_alone else link_test(group)
    return found if found is not None and found.cause == "link" else None
