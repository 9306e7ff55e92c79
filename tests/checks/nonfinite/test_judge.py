"""The pure judge of where a failure began."""

import random

from lightning_nanwatch.capture.step import Flag
from lightning_nanwatch.checks.nonfinite.judge import first_failures


def test_ranks_that_fail_after_a_collective_has_spread_it_are_not_blamed():
    generator = random.Random(1)
    for _ in range(200):
        world, era = generator.randint(2, 9), generator.randint(0, 4)
        guilty = set(generator.sample(range(world), generator.randint(1, world - 1)))
        flags = {
            rank: [Flag("forward", 0, each, True, True) for each in range(era + (rank not in guilty), 5)]
            + [Flag("loss", 0, 5)]
            for rank in range(world)
        }
        assert first_failures(flags).keys() == guilty
