"""What TensorBoard is given, read back with its own loader."""

import math
import random
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import CSVLogger
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray
from torch.distributed._functional_collectives import all_reduce
from torchmetrics import MeanMetric, MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy

from lightning_nanwatch import NanWatch, RankCurves
from lightning_nanwatch.checks.curves.metrics import local_values
from lightning_nanwatch.records.incident_log import read_incidents
from tests.support.models import NAN, Net, Validated, batches, curve, events, fit, same, spoiled
from tests.support.ranks import launch, run_ranks


def test_each_rank_has_its_own_curves_at_the_trainers_interval(tmp_path):
    def job(rank):
        losses = []

        def loss(self, batch, _):
            time.sleep(0.05 * rank)
            losses.append(self.loss(batch))
            return losses[-1]

        model, val = Validated(loss), batches(rank, 2 + rank)
        fit(tmp_path, model, batches(rank, 8, 8 + rank), val=val, accumulate_grad_batches=2, log_every_n_steps=2)
        return torch.stack(losses).view(4, 2).mean(1).tolist(), sum(model.eval().loss(b) for b in val).item() / len(val)

    results = run_ranks(job)
    for rank, (losses, val_loss) in enumerate(results):
        run = f"rank_{rank}"
        assert curve(tmp_path, run, "nanwatch/train_loss") == pytest.approx({1: losses[1], 3: losses[3]})
        assert curve(tmp_path, run, "nanwatch/batch_size") == {1: 8 + rank, 3: 8 + rank}
        assert list(curve(tmp_path, run, "nanwatch/val_loss").values()) == pytest.approx([val_loss])
    assert (
        curve(tmp_path, "rank_0", "nanwatch/step_time")[3] < 0.1 <= curve(tmp_path, "rank_1", "nanwatch/step_time")[3]
    )
    spread = curve(tmp_path, "all_ranks", "nanwatch_spread/train_loss")
    assert spread[3] == pytest.approx(abs(results[0][0][3] - results[1][0][3]), abs=1e-6)


def test_the_gradient_norm_is_each_ranks_own(tmp_path):
    def job(rank):
        own, twin = batches(rank, 3), Net()
        fit(tmp_path, Net(optimizer=lambda p: torch.optim.SGD(p, 0.0)), own, log_every_n_steps=1)
        gradients = [torch.autograd.grad(twin.loss(batch), twin.parameters()) for batch in own]
        return {step: torch.nn.utils.get_total_norm(each).item() for step, each in enumerate(gradients)}

    for rank, expected in enumerate(run_ranks(job)):
        assert curve(tmp_path, f"rank_{rank}", "nanwatch/grad_norm") == pytest.approx(expected, rel=1e-5)


def test_the_lead_up_to_an_incident_is_written_in_full_and_in_order(tmp_path):
    run_ranks(lambda rank: fit(tmp_path, Net(), spoiled(rank, 1, 52, count=60), log_every_n_steps=10))
    points = events(tmp_path, "rank_1").Scalars("nanwatch/train_loss")
    assert [each.step for each in points] == [9, 19, *range(21, 53)]
    assert math.isnan(points[-1].value)
    assert math.isfinite(curve(tmp_path, "rank_0", "nanwatch/train_loss")[52])


def test_an_incident_is_in_the_text_tab_and_users_text_stays_text(tmp_path):
    key = "<img src=x> ![a](b) **c**"

    def job(rank):
        data = [{"y": y, key: x} for x, y in spoiled(rank, 0)]
        fit(tmp_path, Net(lambda self, batch, _: self.loss((batch[key], batch["y"]))), data)

    run_ranks(job, 1)
    (event,) = events(tmp_path, "all_ranks").Tensors("nanwatch/nonfinite/text_summary")
    html = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
    assert "&lt;img src=x&gt; ![a](b) **c**" in html
    assert "<img" not in html


class Measured(Net):
    def __init__(self):
        super().__init__()
        self.seen, self.accuracy = MeanMetric(), MulticlassAccuracy(3, average="micro")

    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank), sync_dist=True)
        self.seen.update(10.0 * self.global_rank)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.accuracy.update((batch[1] + self.global_rank) % 3, batch[1])  # right on rank 0 alone
        self.log("val_acc", self.accuracy)
        self.log("val_rank", float(self.global_rank), sync_dist=True)

    def on_validation_end(self):
        self.results = {name: value.item() for name, value in self.trainer.callback_metrics.items()}


def test_logged_values_and_metrics_are_drawn_for_each_rank_and_stay_synced(tmp_path):
    def job(rank):
        model, curves = Measured(), RankCurves(track=["rank", "seen", "val_acc", "val_rank", "typo"])
        fit(tmp_path, model, batches(rank), [curves], val=batches(rank), log_every_n_steps=3)
        return model.results

    exits = launch(job)
    assert "['typo']" in exits[0].output
    for rank, each in enumerate(exits):
        assert each.value == {"rank": 0.5, "val_acc": 0.5, "val_rank": 0.5}
        expected = {"rank": rank, "rank_epoch": rank, "seen": 10 * rank, "val_acc": 1 - rank, "val_rank": rank}
        for name, value in expected.items():
            assert set(curve(tmp_path, f"rank_{rank}", f"nanwatch/logged/{name}").values()) == {value}


def test_manual_optimization_draws_the_returned_loss(tmp_path):
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            return torch.tensor(10.0 * self.global_rank + batch_idx)

    run_ranks(lambda rank: fit(tmp_path, Manual(), batches(rank, 3), log_every_n_steps=1))
    assert curve(tmp_path, "rank_1", "nanwatch/train_loss") == {0: 10, 1: 11, 2: 12}


@pytest.mark.parametrize("csv", [False, True])
def test_with_no_logger_and_beside_another(tmp_path, csv):
    def job(rank):
        logger = CSVLogger(tmp_path, name="", version="") if csv else False
        fit(tmp_path, Net(), spoiled(rank, 1, value=NAN), [NanWatch("skip")], logger=logger, log_every_n_steps=1)

    run_ranks(job)
    (log,) = (tmp_path / "nanwatch").rglob("incidents.jsonl")
    assert len(curve(log.parent, "rank_1", "nanwatch/train_loss")) == 6
    assert len(read_incidents(tmp_path / "nanwatch" / "incidents.jsonl")) == 1


def test_a_metrics_warnings_are_hidden_and_the_users_are_not_shown_again():
    class Wary(MeanMetric):
        def compute(self):
            warnings.warn("the metric's", stacklevel=1)
            return super().compute()

    metric = Wary()
    metric.update(2.0)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("the user's", stacklevel=1)
            assert local_values("mean", metric, metric.device, may_rerun=True) == {"mean": 2}
    assert [str(each.message) for each in shown] == ["the user's"]


class Sampled(MeanMetric):
    def compute(self):
        return super().compute() + 0 * (torch.rand(()) + random.random() + np.random.rand())


class Reduced(MeanMetric):
    def compute(self):
        dist.all_reduce(mean := super().compute())
        return mean


class Sent(MeanMetric):
    def compute(self):
        dist.send(mean := super().compute(), 1)
        return all_reduce(mean, "sum", dist.group.WORLD)


class Late(MeanMetric):
    def compute(self):
        if self.update_count < 4:
            raise ValueError("too few samples")
        return super().compute()


def test_tracked_metrics_leave_the_run_as_it_is_whatever_they_do(tmp_path):
    def loss(self, batch, _):
        value = self.loss(batch)
        self.sampled.update(2.0)
        self.late.update(3.0)
        self.error(value, torch.zeros(()))  # The metric keeps this result, with its graph.
        if self.global_rank == 0:
            self.reduced.update(1.0)
            self.sent.update(1.0)
        return value

    def job(rank):
        outcomes = []
        for callbacks in ([], [NanWatch(track=["sampled", "error", "reduced", "sent", "late"], diagnose="always")]):
            seed_everything(0)
            model = Net(loss, dropout=0.5)
            model.sampled, model.error, model.reduced = Sampled(), MeanSquaredError(), Reduced()
            model.sent, model.late = Sent(), Late()
            state = fit(tmp_path, model, batches(rank), callbacks, log_every_n_steps=2).state
            outcomes.append((state, (torch.rand(()).item(), random.random(), np.random.rand())))
        return same(outcomes[0][0], outcomes[1][0]) and outcomes[0][1] == outcomes[1][1]

    exits = launch(job)
    assert all(each.value for each in exits)
    assert exits[0].output.count("has no curve") == 1 and "communicates with other ranks" in exits[0].output
    assert "has no curve" not in exits[1].output
    assert curve(tmp_path, "rank_1", "nanwatch/logged/late") == {3: 3, 5: 3}
    assert set(curve(tmp_path, "rank_1", "nanwatch/logged/sampled").values()) == {2}
    assert len(curve(tmp_path, "rank_1", "nanwatch/logged/error")) == 3
    assert "nanwatch/logged/reduced" not in events(tmp_path, "rank_0").Tags()["scalars"]


def test_a_function_that_a_tracked_metric_calls_is_still_compiled_for_the_user():
    def job(_):
        dist.init_process_group("gloo")
        graphs = []
        double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)

        class Doubled(MeanMetric):
            def compute(self):
                return double(super().compute())

        metric = Doubled()
        metric.update(2.0)
        assert local_values("mean", metric, metric.device, may_rerun=True) == {"mean": 4} and not graphs
        assert metric.compute() == 4 and len(graphs) == 1

    run_ranks(job)


def test_the_users_own_compute_is_not_run_and_its_states_are_drawn(tmp_path):
    class Counted(MeanMetric):
        def compute(self):
            (tmp_path / "computed").touch()

    class Halved(MeanMetric):
        def update(self, value):
            super().update(value / 2)

    def loss(self, batch, _):
        self.counted.update(self.global_rank + 1.0)
        self.halved.update(self.global_rank + 1.0)
        return self.loss(batch)

    def job(rank):
        model = Net(loss)
        model.counted, model.halved = Counted(), Halved()
        fit(tmp_path, model, batches(rank), [NanWatch(track=["counted", "halved"])], log_every_n_steps=3)

    run_ranks(job)
    assert not (tmp_path / "computed").exists()
    assert curve(tmp_path, "rank_1", "nanwatch/logged/counted/mean_value_epoch") == {6: 12}
    assert curve(tmp_path, "rank_1", "nanwatch/logged/halved") == {2: 1, 5: 1}
