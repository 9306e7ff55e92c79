"""A good checkpoint is never replaced by a bad one."""

from collections.abc import Callable
from typing import Any

import fsspec

from lightning_nanwatch.records.own_failure import OwnFailures
from lightning_nanwatch.runtime.patches import Patches
from lightning_nanwatch.runtime.run import Run


class CheckpointGuard:
    """Every checkpoint is preceded by ``check``, which raises or repairs unless the user only wants warnings.

    While ``damaged`` is set, no good file is overwritten or removed. That covers such runs, and a
    ``ModelCheckpoint(save_on_exception=True)`` that fires after the run has stopped; ``lasting`` outlives the run
    for that reason.
    """

    def __init__(self, run: Run, lasting: Patches, check: Callable[[], None]) -> None:
        self._run, self._check = run, check
        self.damaged = False
        self.running = True
        self._bad_files: set[str] = set()
        self._failures = OwnFailures()
        run.patches.wrap(run.trainer, "save_checkpoint", self._before_saving)
        lasting.wrap(run.trainer.strategy, "save_checkpoint", self._save)
        lasting.wrap(run.trainer.strategy, "remove_checkpoint", self._remove)

    def _before_saving(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._check()
        original(*args, **kwargs)

    def _save(self, original: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if self.damaged:
            if not self.running or self._holds_good_file(str(filepath)):
                return self._explain(f"{filepath} was not written")
            self._bad_files.add(str(filepath))
        else:
            self._bad_files.discard(str(filepath))
        original(checkpoint, filepath, *args, **kwargs)

    def _holds_good_file(self, path: str) -> bool:
        def exists() -> bool:
            system, name = fsspec.url_to_fs(path)
            return path not in self._bad_files and system.exists(name)

        return bool(self._run.gather("a checkpoint's path", exists).get(0))  # sharded ranks must all save, or none

    def _remove(self, original: Callable[..., None], filepath: Any) -> None:
        if self.damaged and str(filepath) not in self._bad_files:
            return self._explain(f"{filepath} was kept")
        original(filepath)

    def _explain(self, what: str) -> None:
        if self._run.rank == 0:
            self._failures.warn_once(what[-4:], f"{what}, because the model's state is not finite now.")
