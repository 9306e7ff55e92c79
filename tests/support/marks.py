"""Marks for tests and their parameters."""

import lightning
import pytest
import torch
from packaging.version import Version

#: The oldest admitted releases lack some things, which docs/setups.md lists.
IS_OLD_TORCH = Version(torch.__version__) < Version("2.13")
IS_OLD_LIGHTNING = Version(lightning.__version__) < Version("2.6")
on_recent_torch = pytest.mark.skipif(IS_OLD_TORCH, reason="older releases of torch lack this")
on_recent_lightning = pytest.mark.skipif(IS_OLD_LIGHTNING, reason="older releases of Lightning lack this")


def slow(*cases):
    return [pytest.param(*each, marks=pytest.mark.slow) for each in cases]
