"""Which record failed: ids, mixed batches, repeats, evaluations, FSDP2, frozen weights and batches of a class."""

import json
import sys
from collections import UserDict

import psutil
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import default_collate
from torchmetrics import MeanMetric, SumMetric

from lightning_nanwatch import NanWatch, replay_bundle
from lightning_nanwatch.cli import main
from lightning_nanwatch.records.bundle import Bundle
from tests.support.accelerators import on
from tests.support.marks import on_recent_torch
from tests.support.models import NAN, Net, alarms, fit, make_trainer, same, the_alarm
from tests.support.ranks import ROOT, launch, run_ranks
from tests.support.records import OnRecords, in_order, line_of, named, records

BAD, ZERO = torch.full((6,), NAN), torch.zeros(6)


def test_the_report_lists_each_record_once_and_its_id_stays_text(tmp_path, capsys):
    name = "<script>\x1b[2J\n" + "x" * 900

    def job(rank):
        watch = NanWatch("skip", max_skip_share=1, describe_sample=lambda batch, at: name + batch["file_name"][at])
        rows = records(x=dict.fromkeys([33, 37, 70], BAD))
        fit(tmp_path, OnRecords(), in_order(rows, rank), [watch], max_epochs=2)

    assert "\x1b" not in launch(job)[0].output
    found = alarms(tmp_path)
    assert [[index for index, _ in named(each)] for each in found] == [[33, 37], [70]] * 2
    assert ["Again" in each.details for each in found] == [False, False, True, True]
    assert main(["report", str(tmp_path), "--samples", "--html"]) == 0
    listed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["index"], each["count"]) for each in listed] == [(33, 2), (37, 2), (70, 2)]
    assert all(len(each["id"]) == 200 and each["id"].endswith(f"scan_{each['index']}.npy") for each in listed)
    page = (tmp_path / "nanwatch" / "report.html").read_text()
    assert "<script>" not in page and "scan_70.npy" in page


class Normalised(OnRecords):
    def forward(self, x):
        return super().forward(x / x.abs().sum(1, keepdim=True))  # the division


def mixup(rows):
    batch, partner = default_collate(rows), torch.randperm(len(rows))
    return {"x": 0.7 * batch["x"] + 0.3 * batch["x"][partner], "y": batch["y"]}


def pack(rows):
    return {"x": default_collate(rows)["x"].view(-1, 2, 6).abs().sum(1), "y": default_collate(rows)["y"][::2]}


@pytest.mark.parametrize(
    ("collate", "values"), [(mixup, {37: torch.tensor([NAN, 0, 1, 2, 3, 4])}), (pack, {37: ZERO, 39: ZERO})]
)
def test_mixed_samples_are_named_as_candidates(tmp_path, collate, values):
    def job(rank):
        fit(tmp_path, Normalised(), in_order(records(x=values), rank, collate_fn=collate))

    incident = the_alarm(tmp_path, job)
    assert (37, "scan_37.npy") in named(incident) and len(incident.samples) <= 4
    assert len(incident.samples) == 1 or ("candidates" in incident.message and incident.samples[0]["candidate"])


def test_one_row_of_packed_records_and_a_second_loader_name_the_right_record(tmp_path):
    def join(rows):
        return {"x": default_collate(rows)["x"][None], "y": default_collate(rows)["y"][None]}

    def job(rank):
        model = Net(lambda self, batch, _: OnRecords.loss(self, {name: each[0] for name, each in batch.items()}))
        fit(tmp_path / "packed", model, in_order(records(x={37: BAD}), rank, collate_fn=join))
        other = records(x={37: BAD}, file_name={37: "other.npy"})
        model = Net(lambda self, batch, _: sum(OnRecords.loss(self, each) for each in batch.values()))
        fit(tmp_path / "two", model, {"a": in_order(records(), rank), "b": in_order(other, rank)})

    run_ranks(job)
    assert named(the_alarm(tmp_path / "packed")) == [(37, "scan_37.npy")]
    assert the_alarm(tmp_path / "two").samples == [
        {"rank": 1, "position": 2, "index": 37, "id": "other.npy", "loader": "['b']"}
    ]


class Evaluated(Normalised):
    def __init__(self):
        super().__init__()
        self.total = SumMetric(nan_strategy="disable")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.total.update(self.loss(batch))
        self.log("total", self.total)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return {"logits": self(batch.pop("x"))}


@pytest.mark.parametrize(("stage", "kind"), [("validate", "cpu"), ("test", "cpu"), ("test", "standin")])
def test_an_evaluation_gets_its_line_and_sample(tmp_path, stage, kind):
    def job(rank):
        loaders = [in_order(records(32), rank), in_order(records(x={37: ZERO}), rank)]
        trainer = make_trainer(tmp_path, [NanWatch(diagnose="always")], **on(kind) if kind != "cpu" else {})
        getattr(trainer, stage)(Evaluated(), loaders, verbose=False)

    incident = the_alarm(tmp_path, job)
    assert (incident.stage, incident.ranks, named(incident)) == (stage, [1], [(37, "scan_37.npy")])
    assert (incident.cause, incident.source) == ("computation", line_of("the division", __file__))


@pytest.mark.parametrize(
    ("stage", "kind", "fault"), [("test", "cpu", ZERO), ("test", "standin", ZERO), ("validate", "cpu", BAD)]
)
def test_by_default_an_evaluation_names_the_sample_that_its_outputs_or_batch_show(tmp_path, stage, kind, fault):
    def job(rank):
        model = Evaluated()
        getattr(make_trainer(tmp_path, **on(kind) if kind != "cpu" else {}), stage)(
            model, in_order(records(x={37: fault}), rank)
        )

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, named(incident), incident.cause) == ([1], [(37, "scan_37.npy")], "unknown")
    (report,) = run_ranks(lambda _: replay_bundle(tmp_path / "nanwatch" / incident.bundle, Evaluated()), 1)
    assert (report.outcome, [each["index"] for each in report.samples]) == ("reproduced", [37])


class Sharded(OnRecords):
    def __init__(self):
        super().__init__(norm=nn.LayerNorm)

    def configure_model(self):
        for part in (self.body, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        size = self(batch["x"]).exp().sum(1) * batch["x"].abs().sum(1)
        return super().loss(batch) + 0.01 * size.sqrt().mean()  # the root


@pytest.mark.parametrize("world", [2, 3])
@on_recent_torch
def test_fsdp2_names_a_fault_in_backward_and_the_reruns_change_nothing(tmp_path, world):
    def job(rank):
        data = in_order(records(144, x={49: ZERO}), rank, world)
        watches = {"rerun": NanWatch("skip"), "not": NanWatch("skip", diagnose=False)}
        return [
            fit(tmp_path / n, Sharded(), data, [w], strategy=ModelParallelStrategy(world, 1))
            for n, w in watches.items()
        ]

    assert all(same(first.state, second.state) for first, second in run_ranks(job, world))
    incident = the_alarm(tmp_path / "rerun")
    assert (incident.origin, incident.cause, named(incident)) == ("backward", "computation", [(49, "scan_49.npy")])
    assert incident.source == line_of("the root", __file__)


class Logging(OnRecords):
    def __init__(self):
        super().__init__()
        self.mean, self.seen = MeanMetric(nan_strategy="disable"), SumMetric()

    def training_step(self, batch, batch_idx):
        self.mean.update(loss := self.loss(batch))
        self.seen.update(len(batch["y"]))
        self.log("epoch_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=8)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss


@pytest.mark.parametrize("bad", [33, 49])
def test_a_skipped_window_is_taken_out_of_logs_and_metrics(tmp_path, bad):
    def job(rank):
        own, results = list(in_order(records(x={bad: BAD}), rank)), []
        for data, callbacks in ((own[:2] + own[4:], []), (own, [NanWatch("skip")])):
            model = Logging()
            fit(
                tmp_path,
                model,
                data,
                [*callbacks, EarlyStopping("epoch_loss")],
                accumulate_grad_batches=2,
                max_epochs=2,
            )
            results.append([*map(float, model.trainer.callback_metrics.values()), float(model.seen.compute())])
        return results

    assert all(never == skipped for never, skipped in run_ranks(job))


class Encoding(UserDict):
    """It is built as a tokenizer's output is."""

    def scaled(self):
        return self["x"] / self["x"].abs().sum(1, keepdim=True)


class Adapter(OnRecords):
    def __init__(self, fill=1.0, rows=10):
        super().__init__()
        self.base = nn.Embedding.from_pretrained(torch.full((rows, 6), fill))

    def loss(self, batch):
        return F.cross_entropy(self(batch.scaled() * self.base(batch["y"])), batch["y"])


def encoded(rows):
    return Encoding(default_collate(rows))


def test_a_frozen_base_is_not_copied_and_the_bundle_knows_it_by_its_fingerprint(tmp_path):
    rows = 16_000_000  # These take 366 MiB.

    def job(rank):
        import resource

        model, data = Adapter(rows=rows), in_order(records(x={20: ZERO}), 0, 1, collate_fn=encoded)
        before = psutil.Process().memory_info().rss >> 20
        make_trainer(tmp_path, [NanWatch("skip")]).fit(model, data)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) - before
        folder = tmp_path / "nanwatch" / "step_2"
        return grown, replay_bundle(folder, model).message, replay_bundle(folder, Adapter(2.0)).message

    ((grown, same_base, other_base),) = run_ranks(job, 1)
    assert grown < 250 and named(the_alarm(tmp_path)) == [(20, "scan_20.npy")]
    assert same_base.startswith("Reproduced") and "frozen" not in same_base and "frozen" in other_base
    bundle = Bundle.read(tmp_path / "nanwatch" / "step_2")
    assert list(bundle.fingerprints) == ["base.weight"] and "head.weight" in bundle.parameters


def test_a_bundle_of_format_2_opens_and_imports_nothing():
    folder = ROOT / "tests" / "fixtures" / "format_2" / "step_2"

    def job(_):
        from lightning_nanwatch.replay.packing import unpack

        module = sys.modules.pop(Encoding.__module__)
        unpack(Bundle.read(folder), "")
        was_imported, sys.modules[module.__name__] = module.__name__ in sys.modules, module
        return was_imported, replay_bundle(folder, Adapter()).outcome

    assert run_ranks(job, 1) == [(False, "reproduced")]
