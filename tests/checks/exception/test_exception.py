"""An exception in the user's step or loader."""

import sys
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_nanwatch.adapters.offline_replay import replay_bundle
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from tests.support import records as support
from tests.support.accelerators import on
from tests.support.models import Net, Ready, Stream, alarms, batches, fit, hooks, make_trainer, the_alarm
from tests.support.own_loop import guarded
from tests.support.ranks import launch, run_ranks
from tests.support.records import OnRecords, in_order, line_of, marked, named, number_of, records


@pytest.mark.parametrize(("world", "indices"), [(1, [20]), (3, [50]), (2, [34, 40]), (2, [36, 37])])
def test_labels_out_of_range_are_named_and_the_error_goes_on(tmp_path, world, indices):
    def job(rank):
        rows = records(y=dict.fromkeys(indices, torch.tensor(7)))
        make_trainer(tmp_path, [NanWatch(hang_timeout=20)]).fit(OnRecords(), in_order(rows, rank, world))

    exits, incident = launch(job, world), the_alarm(tmp_path)
    guilty = sorted({index % world for index in indices})
    assert (incident.kind, incident.ranks, incident.step, incident.cause) == ("exception", guilty, 2, "data")
    assert named(incident) == [(index, f"scan_{index}.npy") for index in indices]
    assert incident.source == line_of("the loss", support.__file__) and "got 7" in incident.details["Value"]
    for rank, each in enumerate(exits):
        last = each.error.splitlines()[-1]
        assert last == "IndexError: Target 7 is out of bounds." if rank in guilty else "Target 7" in last


class Tokens(OnRecords):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 6)

    def validation_step(self, batch, batch_idx):
        return self(self.table(batch[0]).mean(1))  # the lookup


def test_a_token_out_of_range_in_a_validation_stream(tmp_path):
    def job(rank):
        rows = [(torch.arange(4) + i, f"doc/{rank}/{i}") for i in range(24)]
        rows[13][0][2] += 900 * rank
        make_trainer(tmp_path).validate(Tokens(), DataLoader(Stream(rows), 8), verbose=False)

    launch(job)
    incident = the_alarm(tmp_path)
    assert (incident.stage, incident.ranks, named(incident)) == ("validate", [1], [(None, "doc/1/13")])
    assert incident.source == line_of("the lookup", __file__) and "915" in incident.details["Value"]


class Unreadable(Ready):
    def __getitem__(self, index):
        if index == 37:
            raise OSError("truncated file")  # the read
        return self.items[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_loader_names_its_record(tmp_path, workers):
    exits = launch(lambda rank: fit(tmp_path, OnRecords(), in_order(Unreadable(records()), rank, num_workers=workers)))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, named(incident), incident.source) == ([1], [(37, None)], line_of("the read", __file__))
    assert "33, 35, 37, 39, 41, 43, 45, 47" in " ".join(incident.message.split())
    assert incident.summary == "OSError: truncated file" and "OSError" in exits[1].error


def test_a_bug_in_the_step_blames_no_sample_and_an_interrupt_is_no_incident(tmp_path):
    def job(_):
        with pytest.raises(RuntimeError):
            fit(tmp_path / "bug", Net(lambda self, batch, _: self.head(batch["x"])), in_order(records(), 0, 1))
        with pytest.raises(SystemExit):
            fit(tmp_path / "exit", Net(lambda *_: sys.exit(3)), in_order(records(), 0, 1))

    run_ranks(job, 1)
    assert (the_alarm(tmp_path / "bug").samples, the_alarm(tmp_path / "bug").cause) == ([], "unknown")
    assert not alarms(tmp_path / "exit")


def prune():
    raise ValueError("the skip connection has 64 channels")  # the pruning


@pytest.mark.parametrize("collate", [None, lambda rows: default_collate(rows)])
def test_any_other_exception_is_not_rerun_and_gets_the_batch_as_candidates(tmp_path, collate):
    def job(rank):
        calls = []

        def loss(self, batch, batch_idx):
            calls.append(batch_idx)
            if (rank, batch_idx) == (1, 2):
                prune()
            return OnRecords.loss(self, batch)

        with suppress(ValueError):
            fit(tmp_path, Net(loss), in_order(records(), rank, collate_fn=collate))
        return calls

    assert launch(job)[1].value == [0, 1, 2]
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.source) == ("exception", [1], line_of("the pruning", __file__))
    assert [(each["index"], each["candidate"]) for each in incident.samples] == [(i, True) for i in range(33, 48, 2)]


class Gathering(OnRecords):
    def loss(self, batch):
        return -self(batch["x"]).log_softmax(1).gather(1, batch["y"][:, None]).mean()


def test_after_a_device_assert_the_batch_replays_on_the_cpu(tmp_path):
    def job(rank):
        fit(tmp_path, Gathering(), in_order(records(y={37: torch.tensor(7)}), rank), **on("standin"))

    assert "device-side assert" in launch(job)[1].error
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks) == ("exception", [1]) and "--device cpu" in incident.details["Replay"]
    assert [(each["index"], each["candidate"]) for each in incident.samples] == [(i, True) for i in range(33, 48, 2)]
    (replayed,) = launch(lambda _: replay_bundle(tmp_path / "nanwatch" / incident.bundle, Gathering(), "cpu"), 1)
    assert "gather got 7, which is outside 0 to 2" in replayed.value.message and replayed.value.outcome == "reproduced"


def needing_a_vocabulary(hook):
    class Model(OnRecords):
        def prepare_data(self):
            self.vocabulary = ["a"]

    def use(self, *args, **kwargs):
        assert self.vocabulary  # the use
        return getattr(OnRecords, hook)(self, *args, **kwargs)

    setattr(Model, hook, use)
    return Model()


@pytest.mark.parametrize(("world", "hook"), [(2, "setup"), (3, "configure_optimizers"), (3, "on_train_epoch_end")])
@pytest.mark.slow
def test_state_that_only_rank_0_has(tmp_path, world, hook):
    def job(rank):
        make_trainer(tmp_path, max_epochs=2).fit(needing_a_vocabulary(hook), in_order(records(), rank, world))

    exits = launch(job, world)
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.source) == (list(range(1, world)), line_of("the use", __file__))
    assert "vocabulary is not set on this rank" in incident.details["Why"] and "prepare_data" in incident.details["Why"]
    assert all("no attribute 'vocabulary'" in each.error.splitlines()[-1] for each in exits)


@pytest.mark.parametrize("guilty", [[0], [0, 1]])
def test_an_error_in_setup_is_reported_unless_every_rank_raises_it(tmp_path, guilty):
    def job(rank):
        failing = hooks(setup=lambda *_, **__: 1 / (rank not in guilty))
        fit(tmp_path, OnRecords(), in_order(records(), rank), [failing, NanWatch()])

    assert all("ZeroDivisionError" in each.error.splitlines()[-1] for each in launch(job))
    assert [each.ranks for each in alarms(tmp_path)] == ([[0]] if guilty == [0] else [])


@pytest.mark.parametrize("name", ["loss", "no_such_name"])
def test_an_attribute_that_only_the_module_inside_ddp_has(tmp_path, name):
    def job(rank):
        with guarded(tmp_path) as (model, train):
            train(batches(rank)[0])
            getattr(model, name)  # the attribute

    assert all("AttributeError" in each.error.splitlines()[-1] for each in launch(job))
    found = [(each.ranks, number_of(each.source), each.details["Next"][:19]) for each in alarms(tmp_path)]
    assert found == ([([0, 1], marked("the attribute", __file__), "write .module.loss.")] if name == "loss" else [])
