"""Verdicts where the batch, or the model's state, is not just stacked tensors and buffers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_nanwatch import NanWatch, read_incidents, replay_bundle
from tests.support.faults import corrupt, once_at, positions
from tests.support.models import INF, NAN, Net, alarms, batches, fit, samples, spoiled, the_alarm
from tests.support.ranks import run_ranks


def verdicts(folder, jobs, world=2):
    """The first alarm of each of several runs, which share one launch."""
    run_ranks(lambda rank: [job(folder / name, rank) and None for name, job in jobs.items()], world)
    return {name: alarms(folder / name)[0] for name in jobs}


def recurrent(loss):
    model = Net(loss, norm=nn.LayerNorm)
    model.rnn, model.carried = nn.GRU(1, 6, batch_first=True), None
    model.rnn.requires_grad_(False)  # not every run uses it
    return model


def through(change):
    return lambda folder, rank: fit(
        folder, recurrent(lambda s, b, _: s.loss((change(s, b[0]), b[1]))), spoiled(rank, 1)
    )


def given_as(convert, back):
    def job(folder, rank):
        fit(folder, Net(lambda s, b, _: s.loss((back(b[0]), b[1]))), [(convert(x), y) for x, y in spoiled(rank, 1)])

    return job


def with_input_gradient(self, x):
    return x + torch.autograd.grad(self(x).sum(), x, create_graph=True)[0]


def saving(self, x):
    self.trainer.save_checkpoint(f"{self.trainer.log_dir}/latest.ckpt")
    return x


def carrying(self, x):
    self.carried = (self.rnn(x[..., None], self.carried and self.carried[0])[1].detach(),)
    return x + self.carried[0][0]


def test_a_nan_sample_is_data_whatever_it_passes_through(tmp_path):
    jobs = {
        "gru": through(lambda self, x: self.rnn(x[..., None])[1][0]),
        "complex": through(lambda self, x: torch.fft.fft(x).abs()),
        "numpy": through(lambda self, x: torch.from_numpy(np.tanh(x.numpy()))),
        "checkpoint in the step": through(saving),
        "carried state": through(carrying),
        "array": given_as(torch.Tensor.numpy, torch.as_tensor),
        "leaf": lambda folder, rank: fit(
            folder,
            Net(lambda s, b, _: s.loss((with_input_gradient(s, b[0]), b[1]))),
            [(x.requires_grad_(), y) for x, y in spoiled(rank, 1)],
        ),
    }
    for name, incident in verdicts(tmp_path, jobs).items():
        assert (incident.cause, incident.path, positions(incident)) == ("data", "batch[0]", [(1, 2)]), name


def collated(size, collate, inputs):
    def job(folder, _):
        x, y = samples(4 * size)
        x[size + 1, 4] = NAN
        model = recurrent(lambda self, b, _: F.cross_entropy(self(inputs(self, b)), b[1]))
        fit(folder, model, DataLoader(TensorDataset(x, y), size, collate_fn=collate))

    return job


def test_samples_in_batches_that_are_hard_to_cut(tmp_path):
    def labels(items):
        return default_collate(items)[1]

    jobs = {
        "pair of lists": collated(
            2, lambda items: ([x for x, _ in items], labels(items)), lambda self, b: torch.stack(b[0])
        ),
        "joined": collated(
            5, lambda items: (torch.cat([x for x, _ in items]), labels(items)), lambda self, b: b[0].view(-1, 6)
        ),
        "packed": collated(
            5,
            lambda items: (pack_sequence([x[:, None] for x, _ in items]), labels(items)),
            lambda self, b: self.rnn(b[0])[1][0],
        ),
        "square and time first": collated(
            6, lambda items: (torch.stack([x for x, _ in items], 1), labels(items)), lambda self, b: b[0].T
        ),
    }
    found = {
        name: [(s["position"], s["index"]) for s in each.samples] for name, each in verdicts(tmp_path, jobs, 1).items()
    }
    assert found == {
        "pair of lists": [(1, 3)],
        "joined": [(1, 6)],
        "packed": [(1, 6)],
        "square and time first": [(1, 7)],
    }


def test_images_and_targets_are_not_the_two_samples_of_a_batch_of_two(tmp_path):
    def job(rank):
        data = [(torch.ones(3, 4, 6) * i, {"boxes": torch.ones(i + 1, 4)}) for i in range(6)]
        data[4][1]["boxes"][0, 0] = NAN
        model = Net(lambda s, b, _: sum(s(x[0]).mean() * t["boxes"].mean() for x, t in zip(*b, strict=True)))
        fit(tmp_path, model, DataLoader(data, 2, collate_fn=lambda items: tuple(zip(*items, strict=True))))

    assert the_alarm(tmp_path, job, 1).samples == [{"rank": 0, "position": 0, "index": 4, "id": None}]


def averaging(self, batch, _):
    loss = self.loss(batch)
    self.average = 0.9 * getattr(self, "average", 1.0) + 0.1 * loss.item()
    return loss / self.average


def counting(self, batch, _):
    self.calls = getattr(self, "calls", 0) + 1
    return self.loss(batch) / torch.tensor(4.0 - self.calls).abs()


def test_attributes_that_the_step_changed_do_not_accuse_hardware(tmp_path):
    def once(model, layer):
        return lambda folder, rank: fit(folder, corrupt(model(), layer, 1, once_at(3)), batches(rank))

    jobs = {
        "average": once(lambda: Net(averaging), "head"),
        "carried[0]": once(
            lambda: recurrent(lambda s, b, _: s.loss((carrying(s, s(b[0]).repeat(1, 2)), b[1]))), "head"
        ),
        "calls": lambda folder, rank: fit(folder, Net(counting), batches(rank)),
    }
    for name, incident in verdicts(tmp_path, jobs).items():
        assert (incident.cause, name in incident.details["Cause"]) == ("unknown", True), incident.message


def test_a_square_that_overflows_a_backward_hook_and_a_value_that_fails_only_in_company(tmp_path):
    def hooked(folder, rank):
        model = Net()
        model.head.register_full_backward_hook(lambda _, given, __: (given[0] * (NAN if rank else 1),))
        fit(folder, model, batches(rank))

    jobs = {
        "square": lambda folder, r: fit(
            folder, Net(lambda s, b, _: s.loss(b) * b[0].pow(2).mean()), spoiled(r, 1, 3, -1e20)
        ),
        "hook": hooked,
        "company": lambda folder, r: fit(folder, Net(), spoiled(r, 1, 3, 1e25), [NanWatch(sync_batchnorm=True)]),
    }
    found = verdicts(tmp_path, jobs)
    assert "power overflows" in found["square"].details["Cause"]
    assert (found["hook"].cause, found["hook"].module) == ("device", "head")
    assert positions(found["company"]) == [(1, 2)]


def test_a_negative_infinity_beside_a_zero_is_no_mask(tmp_path):
    def loss(self, batch, _):
        self.mean[:5] += batch[0][:, :5].mean(0)
        return self.loss((batch[0].clamp(-5, 5), batch[1]))

    def job(rank):
        model = Net(loss)
        model.register_buffer("mean", torch.zeros(6))
        fit(tmp_path, model, spoiled(rank, 1, value=-INF))

    run_ranks(job)
    drift, note = read_incidents(tmp_path)  # Each rank adds its own data to the buffer.
    assert (drift.kind, note.severity, note.step, note.ranks, note.path) == ("replica_drift", "note", 3, [1], "mean")


class Annealed(Net):
    """Its step also asks the trainer, and the other ranks, for what a lone replay does not have."""

    def __init__(self, floor=0.0):
        super().__init__(norm=nn.SyncBatchNorm)
        self.temperature, self.floor = 1.0, floor

    def on_train_epoch_start(self):
        self.temperature = 1.0 - self.current_epoch

    def training_step(self, batch, batch_idx):
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        logits = self(batch[0]) * self.trainer.max_epochs / self.trainer.estimated_stepping_batches
        likeness = logits @ self.all_gather(logits).flatten(0, 1).T / (self.temperature + self.floor)
        return F.cross_entropy(likeness, torch.arange(8) + 8 * (self.trainer.world_size - 1))


def test_a_bundle_replays_with_the_attributes_and_trainer_of_its_run(tmp_path):
    run_ranks(lambda r: fit(tmp_path, Annealed(), batches(r), [NanWatch(sync_batchnorm=True)], max_epochs=2))
    bundle = tmp_path / "nanwatch" / the_alarm(tmp_path).bundle
    ((same, mended),) = run_ranks(lambda _: [replay_bundle(bundle, Annealed(floor)) for floor in (0.0, 0.1)], 1)
    assert (same.outcome, mended.outcome) == ("reproduced", "fixed")
    assert "temperature is 0.0" in same.message
