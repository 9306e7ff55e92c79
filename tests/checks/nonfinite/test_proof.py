"""A cause is given only where it was shown, and a buffer stops a run only once training is hit."""

import pickle
import resource

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from lightning_nanwatch import NanWatch, read_incidents
from tests.support.faults import corrupt, once_at
from tests.support.models import NAN, Net, alarms, batches, finite, fit, hooks, spoiled, the_alarm
from tests.support.ranks import run_ranks
from tests.support.records import OnRecords, in_order, named, records

BAD = torch.full((6,), NAN)
MEAN = torch.zeros(6)


@pytest.mark.parametrize("source", ["iterator", "list on the model", "single batch"])
def test_a_bad_record_in_other_data_is_not_transient(tmp_path, source):
    def job(rank):
        others = [[x.repeat(2, 1), y.repeat(2)] for x, y in spoiled(rank + 2, 3, count=40)]
        extra, once = iter(others), {3: others[3]}
        take = {
            "iterator": lambda self, _: next(extra),
            "list on the model": lambda self, _: self.queue.pop(0),
            "single batch": lambda self, at: once.pop(at, others[0]),
        }[source]
        model = Net(lambda self, batch, at: self.loss(batch) + self.loss(take(self, at)))
        model.queue = list(others)
        fit(tmp_path, model, batches(rank))

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, incident.cause) == ([1], "unknown") and "other data" in incident.details["Cause"]


def test_a_one_off_nan_is_transient_although_the_step_reads_constants(tmp_path):
    def job(rank):
        model = Net(
            lambda self, batch, _: self.loss([(batch[0] - MEAN) * torch.tensor([1.0] * 6), batch[1]]), dropout=0.2
        )
        fit(tmp_path, corrupt(model, "body.0", 1, once_at(3)), batches(rank))

    assert the_alarm(tmp_path, job).cause == "transient"


@pytest.mark.parametrize("at", [0, 40])
def test_weights_that_a_hook_breaks_are_not_the_optimizers_fault(tmp_path, at):
    def job(rank):
        def normalise(trainer, module, outputs, batch, batch_idx):
            if batch_idx >= at:
                module.table.weight.data /= module.table.weight.data.norm(dim=1, keepdim=True)  # Padding gives 0 / 0.

        model = Net(lambda self, batch, _: self.loss(batch) + self.table.weight[1:].mean())
        model.table = nn.Embedding(4, 3, padding_idx=0)
        fit(tmp_path, model, batches(rank, at + 6), [NanWatch(), hooks(on_train_batch_end=normalise)])

    incident = the_alarm(tmp_path, job)
    assert (incident.cause, incident.path) == ("state", "table.weight")


def test_a_learning_rate_that_turns_nan_late_is_the_optimizers_fault(tmp_path):
    def job(rank):
        def spoil(trainer, module, batch, batch_idx):
            trainer.optimizers[0].param_groups[0]["lr"] = NAN if batch_idx >= 40 else 0.01

        fit(
            tmp_path, Net(), batches(rank, 45), [NanWatch(silence=["replica_drift"]), hooks(on_train_batch_start=spoil)]
        )

    incident = the_alarm(tmp_path, job)
    assert (incident.cause, incident.step) == ("optimizer", 40)


class Quantiser(OnRecords):
    """It keeps a running mean of its inputs, which its loss reads."""

    def __init__(self, kind, hides_nan=False):
        super().__init__(norm=nn.Identity)
        self.hides_nan = hides_nan
        if kind == "buffer":
            self.register_buffer("codebook", torch.zeros(6))
        else:
            self.codebook = nn.Parameter(torch.zeros(6), requires_grad=False)

    def loss(self, batch):
        x = batch["x"].nan_to_num() if self.hides_nan else batch["x"]
        loss = F.cross_entropy(self(x - self.codebook.clone()), batch["y"])
        self.codebook.data.lerp_(self.all_gather(batch["x"].mean(0)).mean(0), 0.1)
        return loss


@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_a_nan_input_that_reaches_a_codebook_gets_its_sample(tmp_path, kind):
    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Quantiser(kind), in_order(records(x={37: BAD}), rank)))
    assert (incident.ranks, incident.step, incident.cause) == ([1], 2, "data")
    assert named(incident) == [(37, "scan_37.npy")]


@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_codebook_that_fails_only_the_next_step_is_put_back_and_gets_its_sample(tmp_path, policy):
    def job(rank):
        return fit(tmp_path, Quantiser("buffer", True), in_order(records(x={37: BAD}), rank), [NanWatch(policy)])

    assert all(finite(each.state) and each.steps == (6 if policy == "skip" else 3) for each in run_ranks(job))
    note, failure = (each for each in read_incidents(tmp_path) if each.kind == "nonfinite")
    assert (note.severity, note.step, failure.step, failure.action) == ("note", 2, 3, policy)
    assert (failure.ranks, failure.path, named(failure)) == ([1], "codebook", [(37, "scan_37.npy")])


def with_average(spoils):
    def follow(trainer, module, *_):
        module.average.fill_(NAN if spoils(trainer.global_step) else 1.0)

    model = Net()
    model.register_buffer("average", torch.zeros(3))
    return model, hooks(on_train_batch_end=follow)


@pytest.mark.parametrize(("until", "kept"), [(99, ["epoch=0-step=6.ckpt"]), (18, [])])
def test_the_last_checkpoint_with_sound_buffers_is_kept_until_there_is_a_newer_one(tmp_path, until, kept):
    def job(rank):
        model, follow = with_average(lambda step: 8 <= step <= until)
        callbacks = [NanWatch(), follow, ModelCheckpoint(tmp_path / "saved")]
        return fit(tmp_path, model, batches(rank), callbacks, max_epochs=4, enable_checkpointing=True).steps

    assert run_ranks(job) == [24, 24] and not alarms(tmp_path)
    assert [each.name for each in (tmp_path / "saved").iterdir()] == ["epoch=3-step=24.ckpt"]
    copies = list((tmp_path / "nanwatch").rglob("*.ckpt"))
    assert [each.name for each in copies] == kept and all(finite(torch.load(each)["state_dict"]) for each in copies)


def test_a_buffer_that_was_never_sound_in_a_checkpoint_leaves_no_folder_under_logger_false(tmp_path):
    def job(rank):
        model, follow = with_average(lambda step: step > 1)
        callbacks = [NanWatch(), follow, ModelCheckpoint(tmp_path)]
        fit(tmp_path, model, batches(rank), callbacks, max_epochs=3, enable_checkpointing=True, logger=False)

    run_ranks(job)
    assert [each.name for each in tmp_path.iterdir()] == ["epoch=2-step=18.ckpt"]


def test_a_full_disk_leaves_no_truncated_checkpoint_or_bundle(tmp_path):
    class InPlace(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            with open(path, "wb") as file:
                file.write(pickle.dumps(checkpoint))

    def job(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        model = Net()
        model.large = nn.Parameter(torch.zeros(1 << 16))
        fit(tmp_path, model, spoiled(0, 0), plugins=[InPlace()])

    incident = the_alarm(tmp_path, job, 1)
    assert (incident.cause, incident.checkpoint, incident.bundle) == ("data", None, None)
    assert {each.name for each in (tmp_path / "nanwatch").iterdir()} == {"incidents.jsonl", "run_status.json"}
