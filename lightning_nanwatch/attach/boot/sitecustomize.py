"""Python runs this as it starts, because ``nanwatch run`` puts this folder first on ``PYTHONPATH``.

It reaches launchers, loader workers and other Pythons too. So it only waits for torch to be imported, and then runs the
``sitecustomize`` that it hides.
"""

import importlib
import os
import sys


def _wait_for_torch() -> None:
    try:
        from lightning_nanwatch.attach import arrival
    except Exception as error:
        sys.stderr.write(f"NanWatch cannot watch {sys.executable}, which cannot import it ({error}).\n")
    else:
        arrival.wait_for_torch()


def _run_hidden_module() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = ours
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    try:
        _run_hidden_module()
    finally:
        _wait_for_torch()
