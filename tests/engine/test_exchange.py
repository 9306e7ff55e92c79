"""The exchange at the end of the backward pass, which overlaps DDP's last bucket from the eleventh step on."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanwatch import NanWatch
from lightning_nanwatch.demo.faults import AlteredAllReduce
from tests.end_to_end.corpus.optimizers import stepping_when
from tests.support.models import NAN, Net, alarms, batches, finite, fit, hooks, same, the_alarm
from tests.support.ranks import launch, run_ranks

STEP = 13


class Gathers(TorchDispatchMode):
    """Notes for each all-gather whether it began inside a backward pass."""

    def __init__(self):
        super().__init__()
        self.early = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and "gather" in func.__name__:
            self.early.append(torch._C._current_graph_task_id() != -1)
        return func(*args, **(kwargs or {}))


class Clipping(Net):
    def on_after_backward(self):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


def during(step, mode):
    """A callback that keeps this mode on from that step's start, and has no hook that can change gradients."""
    return hooks(
        on_train_batch_start=lambda trainer, *_: trainer.global_step >= step and mode.__enter__() and None,
        on_train_batch_end=lambda trainer, *_: torch._C._len_torch_dispatch_stack() and mode.__exit__(None, None, None),
    )


@pytest.mark.parametrize(
    ("model", "options", "overlaps"),
    [
        (Net, dict, True),
        (Net, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, True),
        (Net, lambda: {"strategy": DDPStrategy(find_unused_parameters=True, bucket_cap_mb=1e-4)}, True),
        (Net, lambda: {"strategy": DDPStrategy(static_graph=True)}, True),
        (Net, lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, True),
        (lambda: stepping_when(lambda *_: True), dict, True),
        (Clipping, dict, False),
    ],
)
@pytest.mark.slow
def test_it_overlaps_unless_the_users_code_runs_in_the_backward_call_and_a_skip_is_exact(
    tmp_path, model, options, overlaps
):
    window = options().get("accumulate_grad_batches", 1)
    first, count = STEP * window, 16 * window

    def job(rank):
        mode, own = Gathers(), batches(rank, count)
        never = fit(tmp_path / "never", model(), own[:first] + own[first + window :], [], **options())
        own[first][0][2, 0] = NAN if rank == 1 else 0
        skipped = fit(tmp_path / "skip", model(), own, [NanWatch("skip"), during(STEP + 1, mode)], **options())
        return same(never.state, skipped.state), mode.early

    assert run_ranks(job) == [(True, [overlaps] * 2)] * 2
    incident = the_alarm(tmp_path / "skip")
    assert (incident.step, incident.ranks, incident.cause) == (STEP, [1], "data")


def beneath_ddp(rank, victims, alter):
    return during(STEP, AlteredAllReduce(lambda mean: rank in victims and mean.is_floating_point() and alter(mean)))


@pytest.mark.parametrize("policy", ["raise", "skip"])
@pytest.mark.parametrize("victims", [[0], [1], [0, 1]])
def test_no_rank_applies_gradients_that_the_link_has_made_nan(tmp_path, victims, policy):
    def job(rank):
        link = beneath_ddp(rank, victims, lambda mean: mean[:1].fill_(NAN))
        return fit(tmp_path, Net(), batches(rank, STEP + 3), [NanWatch(policy, max_consecutive_skips=1), link])

    assert all(finite(each.state) and each.error.cause == "link" for each in run_ranks(job))
    incident = alarms(tmp_path)[0]
    assert (incident.step, incident.ranks, incident.origin, incident.cause) == (STEP, victims, "reduction", "link")


@pytest.mark.parametrize(("factor", "victims"), [(0.0, [0, 1, 2]), (0.7, [1])])
def test_finite_garbage_is_found_one_step_later(tmp_path, factor, victims):
    def job(rank):
        link = beneath_ddp(rank, victims, lambda mean: mean.mul_(factor))
        return fit(tmp_path, Net(), batches(rank, STEP + 4), [NanWatch(), link]).steps

    assert run_ranks(job, 3) == [STEP + 1] * 3
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).ranks) == ("link_fault", victims)


def test_a_damaged_table_stops_every_rank(tmp_path):
    class Damaging(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.namespace == "c10d" and "gather" in func.__name__:
                dist.Work.unbox(result[1]).wait()
                args[0][0] += dist.get_rank()
            return result

    link = during(STEP, Damaging())
    errors = run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank, 16), [NanWatch(), link]).error)
    assert [(each.kind, each.step) for each in errors] == [("link_fault", STEP)] * 2


@pytest.mark.parametrize("place", ["strategy", "new callback"])
def test_code_that_spoils_the_gradients_on_one_rank_is_skipped_by_all_and_blames_no_link(tmp_path, place):
    def spoil(module):
        if (module.global_rank, module.global_step) == (1, STEP):
            module.head.bias.grad[0] = NAN

    class Spoiling(DDPStrategy):
        def post_backward(self, closure_loss):
            spoil(self.lightning_module)

    def add_callback(trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, STEP):
            trainer.callbacks.append(hooks(on_after_backward=lambda _, module: spoil(module)))

    def job(rank):
        callbacks = [NanWatch("skip"), *[hooks(on_train_batch_start=add_callback)] * (place != "strategy")]
        return fit(tmp_path, Net(), batches(rank, 16), callbacks, strategy=Spoiling() if place == "strategy" else "ddp")

    first, second = run_ranks(job)
    assert torch.equal(first.state["head.bias"], second.state["head.bias"]) and first.steps == 16
    assert (the_alarm(tmp_path).step, the_alarm(tmp_path).ranks, the_alarm(tmp_path).cause) == (STEP, [1], "unknown")


@pytest.mark.parametrize("victims", [[1], [0, 1]])
def test_gradients_that_are_spoiled_after_the_exchange_reach_no_weights(tmp_path, victims):
    def spoil(trainer, module, optimizer):
        if trainer.global_rank in victims and trainer.global_step == STEP:
            module.head.bias.grad[0] = NAN

    callbacks = [NanWatch("skip"), hooks(on_before_optimizer_step=spoil)]
    outcomes = run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank, 16), callbacks))
    incident = the_alarm(tmp_path)
    assert all(finite(each.state) for each in outcomes)
    assert (incident.step, incident.ranks, incident.cause) == (STEP, victims, "unknown")
    assert incident.action == ("skip" if victims == [0, 1] else "raise")


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]])
@pytest.mark.parametrize("value", [0.0, NAN])
def test_a_broken_link_is_stopped_before_any_rank_makes_its_first_update(tmp_path, victims, value):
    def job(rank):
        link = AlteredAllReduce(lambda mean: rank in victims and mean.is_floating_point() and mean.fill_(value))
        return fit(tmp_path, Net(), batches(rank), [NanWatch(), during(0, link)])

    for outcome in run_ranks(job):
        assert torch.equal(outcome.state["head.bias"], Net().head.bias) and outcome.error.cause == "link"


def test_the_ranks_need_not_agree_on_whether_to_overlap(tmp_path):
    def job(rank):
        mode, own = Gathers(), [hooks(on_after_backward=lambda *_: None)] * rank
        fit(tmp_path, Net(), batches(rank, 16), [NanWatch(), *own, during(STEP, mode)])
        return mode.early

    assert run_ranks(job) == [[True] * 3, [False] * 3]
    assert not alarms(tmp_path)


def test_a_row_never_meets_a_bucket_that_one_rank_has_not_launched(tmp_path):
    def loss(self, batch, batch_idx):
        return self.loss(batch) + (0 if (self.global_rank, batch_idx) == (1, STEP) else self.extra.sum())

    def job(rank):
        model = Net(loss)
        model.extra = torch.nn.Parameter(torch.zeros(2))
        return fit(tmp_path, model, batches(rank, 16)).error

    assert [each.value.kind for each in launch(job, timeout=30)] == ["unused_parameters"] * 2
    assert (the_alarm(tmp_path).step, the_alarm(tmp_path).ranks) == (STEP, [1])
