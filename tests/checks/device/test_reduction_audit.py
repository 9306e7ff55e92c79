"""Links that deliver finite garbage, injected beneath DDP, and hooks that change gradients on purpose."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_nanwatch.demo.faults import AlteredAllReduce
from tests.end_to_end.corpus.gradients import Communicating
from tests.support.models import Net, alarms, batches, fit, same, the_alarm
from tests.support.ranks import launch, run_ranks


class Linked(Net):
    """``deliver(self, mean)`` is what the link makes of the averaged bucket."""

    def __init__(self, deliver):
        super().__init__()
        self.deliver = deliver

    def on_before_backward(self, loss):
        self.link = AlteredAllReduce(lambda mean: mean.copy_(self.deliver(self, mean))).__enter__()

    def on_after_backward(self):
        self.link.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("damage", "victims", "begins", "found_at"),
    [
        (torch.zeros_like, [0, 1, 2], 0, 0),
        (torch.neg, [0, 1, 2], 0, 0),
        (torch.zeros_like, [0, 1, 2], 7, 8),
        (lambda mean: mean * 0.7, [1], 7, 8),
        (lambda mean: mean.flip(0), [0, 1, 2], 95, 100),
    ],
)
def test_wrong_gradients_stop_the_run(tmp_path, damage, victims, begins, found_at):
    def deliver(model, mean):
        return damage(mean) if model.global_rank in victims and model.global_step >= begins else mean

    results = run_ranks(lambda rank: fit(tmp_path, Linked(deliver), batches(rank, found_at + 2)), 3)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.cause, incident.ranks, incident.step) == ("link_fault", "link", victims, found_at)
    assert all(each.steps == found_at for each in results)
    assert begins or same(results[0].state, Net().state_dict())


@pytest.mark.parametrize("link_is_broken", [False, True])
def test_with_a_comm_hook_only_a_test_with_known_values_blames_the_link(tmp_path, link_is_broken):
    def job(rank):
        model, all_reduce = Communicating(lambda self, mean: -mean), torch.distributed.all_reduce

        def faulty(tensor, *args, **kwargs):
            work = all_reduce(tensor, *args, **kwargs)
            if link_is_broken and model.global_step >= 1 and tensor.is_floating_point() and work is None:
                tensor.neg_()
            return work

        torch.distributed.all_reduce = faulty
        return fit(tmp_path, model, batches(rank)).steps

    assert run_ranks(job) == [1 if link_is_broken else 6] * 2
    expected = [("link_fault", "Known values did not cross a link intact")] * link_is_broken
    assert [(each.kind, each.summary) for each in alarms(tmp_path)] == expected


def test_compression_and_rounding_are_no_fault(tmp_path):
    class Compressed(Net):
        def on_train_start(self):
            self.trainer.model.register_comm_hook(None, default_hooks.fp16_compress_hook)

    class Rescaled(Net):
        def on_after_backward(self):
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01 * (1 + self.global_step))
            self.head.bias.grad.mul_(1000)

    def job(rank):
        largest = Communicating(lambda _, mean: mean * (mean.abs() > mean.abs().median()))
        for model in (Compressed(), Rescaled(), largest, Communicating(lambda _, mean: mean.bfloat16().float())):
            fit(tmp_path, model, batches(rank))
        strategy = DDPStrategy(gradient_as_bucket_view=True)
        fit(tmp_path, Net(), batches(rank), precision="bf16-true", strategy=strategy, accumulate_grad_batches=2)

    run_ranks(job, 3)
    assert not alarms(tmp_path)


def test_an_unused_parameter_draws_the_error_of_ddp_and_accuses_no_link(tmp_path):
    def job(rank):
        model = Net()
        model.unused = torch.nn.Linear(2, 2)
        fit(tmp_path, model, batches(rank))

    assert all("were not used in producing the loss" in each.error for each in launch(job))
    assert [each.kind for each in alarms(tmp_path)] == ["unused_parameters"]
