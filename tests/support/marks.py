"""Marks for some of a test's parameters."""

import pytest


def slow(*cases):
    return [pytest.param(*each, marks=pytest.mark.slow) for each in cases]
