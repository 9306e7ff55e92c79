"""A NaN in a script that knows nothing of the pack."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatchError
from tests.support.marks import on_recent_torch
from tests.support.models import NAN, alarms, curve, finite, same, state_of, the_alarm
from tests.support.records import line_of
from tests.support.scripts import launch_script, loader_of, loss_of, mlp, run_script, samples, train, wrapped

BAD = 37  # Of two ranks, rank 1 has this record at position 2 of batch 2.


def here(words):
    return line_of(words, __file__)


def records_of(incident):
    return [(each["rank"], each["position"], each["index"]) for each in incident.samples]


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x / x.abs().amax(1, keepdim=True))  # the division


class Rooted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 3, bias=False)

    def forward(self, x):
        return self.first(x).square().sqrt()  # the root


def stopped(folder, model=mlp, loss=loss_of, world=2, loader=loader_of, **spoiled):
    """The incident of a script that must be stopped on every rank, with finite state."""

    def script(_):
        own = wrapped(model())
        with pytest.raises(NanWatchError):
            train(own, loader(samples(**spoiled)), loss=loss)
        return finite(state_of(own))

    assert all(run_script(script, folder, world))
    return the_alarm(folder)


def test_a_nan_in_the_models_forward_pass_gets_its_line_sample_and_cause(tmp_path):
    incident = stopped(tmp_path, Normalised, x={BAD: 0})
    assert (incident.step, incident.ranks, records_of(incident)) == (2, [1], [(1, 2, BAD)])
    assert (incident.source, incident.cause) == (here("the division"), "computation")
    assert "--nanwatch.on_nonfinite=skip" in incident.message


def test_a_nan_in_the_models_backward_pass_gets_its_line(tmp_path):
    incident = stopped(tmp_path, Rooted, x={BAD: 0})
    assert (incident.origin, incident.source, records_of(incident)) == ("backward", here("the root"), [(1, 2, BAD)])


def test_a_nan_in_the_batch_is_the_datas(tmp_path):
    incident = stopped(tmp_path, x={BAD: NAN})
    assert (incident.cause, incident.path, records_of(incident)) == ("data", "batch[0]", [(1, 2, BAD)])


def test_a_weight_that_only_the_loss_reads_is_the_datas_too(tmp_path):
    incident = stopped(tmp_path, weight={BAD: torch.inf})
    assert (incident.cause, incident.path, records_of(incident)) == ("data", "batch[2]", [(1, 2, BAD)])


def test_a_nan_that_the_script_makes_before_the_model_is_not_the_datas(tmp_path):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0] / batch[0].std(1, keepdim=True)), batch[1])

    incident = stopped(tmp_path, loss=loss, world=1, x={BAD: 0})
    assert (incident.cause, records_of(incident)) == ("computation", [(0, 5, BAD)])
    assert "between the loader and the model" in " ".join(incident.message.split())


def logarithm(model, batch):
    scores = model(batch[0])  # the call
    return -(scores.softmax(1)[:, 0] * batch[2]).log().mean()


@on_recent_torch
def test_a_nan_in_the_scripts_loss_gets_its_op_its_lines_and_its_sample(tmp_path):
    incident = stopped(tmp_path, loss=logarithm, weight={BAD: 0})
    assert (incident.origin, incident.cause, records_of(incident)) == ("loss", "computation", [(1, 2, BAD)])
    assert f"log, between {here('the call')} and scripts.py" in incident.message


def test_a_nan_in_the_backward_pass_of_the_scripts_loss_gets_its_op(tmp_path):
    def loss(model, batch):
        return (model(batch[0]).square().sum(1) * batch[2]).sqrt().mean()

    incident = stopped(tmp_path, loss=loss, world=1, weight={BAD: 0})
    assert (incident.origin, records_of(incident)) == ("backward", [(0, 5, BAD)])
    assert "backward of sqrt" in incident.message


def test_copies_that_are_read_ahead_and_reordered_are_found_by_their_contents(tmp_path):
    def ahead(data):
        batches = iter(loader_of(data))
        while window := [each for _, each in zip(range(4), batches, strict=False)]:
            yield from ([each.flip(0) for each in batch] for batch in window)

    incident = stopped(tmp_path, Normalised, world=1, loader=ahead, x={45: 0})
    assert (incident.step, records_of(incident)) == (5, [(0, 5, 45)])


def in_style(style, batches):
    torch.manual_seed(0)
    model = mlp(dropout=0, norm=style != "fsdp2")
    model = fully_shard(model, mesh=init_device_mesh("cpu", (2,))) if style == "fsdp2" else wrapped(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=style == "fused")
    scaler = torch.amp.GradScaler("cpu", enabled=style in ("scaler", "fused"))
    window = 1 + (style == "accumulation")
    for index, batch in enumerate(batches):
        is_due = (index + 1) % window == 0
        with nullcontext() if is_due else model.no_sync():
            scaler.scale(loss_of(model, batch)).backward()
        if is_due:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return state_of(model)


@pytest.mark.parametrize("style", ["ddp", "accumulation", "scaler", "fused", "fsdp2"])
def test_a_skip_equals_a_run_that_never_saw_the_batch(tmp_path, style):
    left_out = (2, 3) if style == "accumulation" else (2,)

    def script(_):
        skipped = in_style(style, loader_of(samples(x={BAD: NAN})))
        return same(skipped, in_style(style, (each for at, each in enumerate(loader_of()) if at not in left_out)))

    assert all(run_script(script, tmp_path, on_nonfinite="skip"))
    incident = the_alarm(tmp_path)
    assert (incident.action, incident.step, records_of(incident)) == ("skip", 2 // len(left_out), [(1, 2, BAD)])
    assert curve(tmp_path, "rank_1", "nanwatch/train_loss")


@pytest.mark.parametrize("way", ["leaves out the step", "cleans the gradients"])
def test_a_script_that_deals_with_a_bad_gradient_itself_goes_on(tmp_path, way):
    def script(_):
        model = wrapped(Rooted())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in loader_of(samples(x={BAD: 0})):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            if way == "cleans the gradients":
                model.module.first.weight.grad.nan_to_num_()
            if model.module.first.weight.grad.isfinite().all():
                optimizer.step()
        return finite(state_of(model))

    assert all(run_script(script, tmp_path)) and not alarms(tmp_path)


def test_an_inf_that_clipping_by_value_removes_is_no_fault(tmp_path):
    def script(_):
        model = wrapped(mlp(norm=False))
        model.module[0].weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), torch.inf))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in loader_of():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
            optimizer.step()

    run_script(script, tmp_path)
    assert not alarms(tmp_path)


def test_a_stop_ends_the_script_with_the_packs_error(tmp_path):
    exits = launch_script(lambda _: train(wrapped(mlp()), loader_of(samples(x={BAD: NAN}))), tmp_path)
    assert all("NanWatchError" in each.error for each in exits)
    assert exits[0].output.count("dataset index 37") == 1


def validated(rank, data, criterion=None, ranks=(0, 1)):
    model = wrapped(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model.train(), optimizer=optimizer)
        with torch.no_grad():
            for x, y, _ in DataLoader(data, 8) if rank in ranks else ():
                (criterion or F.cross_entropy)(model.module.eval()(x), y)  # the evaluation
        dist.barrier()


def test_a_nan_in_an_evaluation_that_one_rank_makes_is_one_warning_with_its_sample(tmp_path):
    run_script(lambda rank: validated(rank, samples(x={BAD: NAN}), ranks=[1]), tmp_path)
    incident = the_alarm(tmp_path)
    assert (incident.severity, incident.stage, incident.batch_idx) == ("warning", "validate", 4)
    assert (incident.source, records_of(incident)) == (here("the evaluation"), [(1, 5, BAD)])


def test_an_evaluation_with_masked_scores_and_a_finite_criterion_is_quiet(tmp_path):
    class Masking(nn.Module):
        def forward(self, scores, _):
            return scores.masked_fill(scores < 0, NAN)

    run_script(lambda rank: [validated(rank, samples(), each) for each in (Masking(), nn.CrossEntropyLoss())], tmp_path)
    assert not alarms(tmp_path)
