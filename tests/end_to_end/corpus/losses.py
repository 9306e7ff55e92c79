"""Programs whose loss changes its level by design."""

from tests.end_to_end.corpus.harness import program
from tests.support.models import Net, batches

STEPS = 130


def scaled(job, factor):
    return job.fit(Net(lambda self, batch, index: (self.loss(batch) + 0.5) * factor(index)), batches(job.rank, STEPS))


@program
def a_large_term_switched_on(job):
    return scaled(job, lambda step: 1 if step < 60 else 50)


@program
def a_large_term_ramped_in(job):
    return scaled(job, lambda step: 1 + 5 * min(max(step - 50, 0), 20))


@program
def tasks_of_different_scale_in_turn(job):
    return scaled(job, lambda step: 100 if step % 2 else 1)


@program
def tasks_of_different_scale_in_blocks(job):
    return scaled(job, lambda step: 100 if step // 20 % 2 else 1)


@program
def a_summed_loss_over_growing_sequences(job):
    return scaled(job, lambda step: 4 ** (step // 40))


@program
def a_loss_that_falls_below_zero(job):
    return job.fit(Net(lambda self, batch, _: self.loss(batch) - 0.6), batches(job.rank, STEPS))
