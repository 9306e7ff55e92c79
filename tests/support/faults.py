"""Faults to inject, and ways to read what was found."""

import torch.nn.functional as F

from tests.support.models import NAN, batches


def kink(guilty, at):
    """A finite loss with a NaN gradient, on one rank at some batches."""

    def loss(self, batch, batch_idx):
        logits = self(batch[0])
        gap = logits.abs().sum() * (0.0 if self.global_rank == guilty and batch_idx in at else 1.0)
        return F.cross_entropy(logits, batch[1]) + 1e-3 * gap.sqrt()

    return loss


def positions(incident):
    return [(each["rank"], each["position"]) for each in incident.samples]


def zeroed(rank, guilty=1, size=8, position=5):
    """Batch 3 of one rank has a sample that is all zeros."""
    own = batches(rank, size=size)
    if rank == guilty:
        own[3][0][position] = 0
    return own


def corrupt(model, layer, rank, when, value=NAN):
    def hook(_, inputs, output):
        return output + value if model.global_rank == rank and when(model) else output

    model.get_submodule(layer).register_forward_hook(hook)
    return model


def once_at(step):
    fired = []
    return lambda model: model.global_step == step and not fired and not fired.append(True)
