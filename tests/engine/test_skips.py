"""The budget of skips."""

import random

from lightning_nanwatch.engine.policy import SkipBudget


def test_skips_never_exceed_their_budget():
    generator = random.Random(2)
    for _ in range(50):
        budget, history, rate = SkipBudget(3, 0.1), [], generator.random() / 4
        for _ in range(400):
            history.append(generator.random() < rate and budget.refusal() is None)
            budget.note(history[-1])
        assert max(sum(history[start : start + 100]) for start in range(400)) <= 10
        assert max(sum(history[start : start + 4]) for start in range(400)) <= 3
