"""Each rank adds one connection to the store, and none if rank 0 has no room for them."""

import resource

import psutil
import pytest

from lightning_nanwatch import NanWatch
from tests.support.models import Net, batches, fit, hooks, spoiled, the_alarm
from tests.support.ranks import launch


@pytest.mark.parametrize("is_short", [False, True])
def test_connections(tmp_path, is_short):
    def job(rank):
        process, counts = psutil.Process(), []
        count = hooks(on_train_end=lambda *_: counts.append(len(process.net_connections("tcp"))))
        fit(tmp_path, Net(), batches(rank), [count])
        if is_short and rank == 0:
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 24, hard))
        fit(tmp_path, Net(), spoiled(rank, 2), [NanWatch("skip"), count])
        return counts[1] - counts[0]

    exits = launch(job, 3)
    assert [each.value for each in exits[1:]] == [0 if is_short else 1] * 2, exits
    assert exits[0].output.count("limit of open files") == is_short
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).cause) == ([2], "data")
