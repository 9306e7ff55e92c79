import os
import threading

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NANWATCH_STRICT"] = "1"

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(autouse=True)
def no_leaks():
    """Fail a test that leaves a thread, a process group or an environment variable in the test process."""

    def environment():
        ignored = ("PYTEST_", "TORCHINDUCTOR_", "KMP_")  # set by pytest, and by libraries as they are imported
        return {name: value for name, value in os.environ.items() if not name.startswith(ignored)}

    threads, variables = set(threading.enumerate()), environment()
    yield
    assert not [t for t in set(threading.enumerate()) - threads if "tqdm" not in type(t).__module__]
    assert not torch.distributed.is_initialized()
    assert environment() == variables
