"""A release of torch that lacks a private name loses one feature of the pack, and the run is still guarded."""

import os
import pkgutil

import pytest

from tests.support.models import Net, finite, fit, spoiled
from tests.support.ranks import launch


@pytest.mark.parametrize(
    "name",
    [
        "torch._foreach_copy_",
        "torch._foreach_norm",
        "torch._C._current_autograd_node",
        "torch._C._current_graph_task_id",
        "torch._C._group_tensors_by_device_and_dtype",
        "torch.distributed.ProcessGroup._get_sequence_number_for_group",
        "torch.distributed.Reducer._check_reducer_finalized",
        "torch.distributed.Reducer._get_zeros_like_grad_buckets",
        "torch.distributed.distributed_c10d._get_default_store",
    ],
)
@pytest.mark.slow
def test_a_nan_is_still_stopped_with_at_most_one_warning(tmp_path, name):
    def job(rank):
        del os.environ["NANWATCH_STRICT"]
        owner, _, attribute = name.rpartition(".")
        if hasattr(pkgutil.resolve_name(owner), attribute):
            delattr(pkgutil.resolve_name(owner), attribute)
        outcome = fit(tmp_path, Net(), spoiled(rank, 1, 12, count=14))
        return outcome.steps, outcome.error.kind, finite(outcome.state)

    for each in launch(job):
        assert each.value == (12, "nonfinite", True), each.error
        assert each.output.count("NanWatch warning") <= 1
