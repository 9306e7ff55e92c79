"""Keeps a good checkpoint from being replaced by a bad one."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec

from lightning_nanwatch.comm.rank_group import RankGroup


class CheckpointGuard:
    """Implements ``Checkpoints``. The strategy's ``save_checkpoint`` and ``remove_checkpoint`` are routed through it.

    It outlives the run, because ``ModelCheckpoint(save_on_exception=True)`` saves after the run has stopped.

    ``in_doubt`` is set when a buffer has turned non-finite outside the training step, and no step has yet shown whether
    training depends on it. Checkpoints are then written as usual, but each file that they replace is first copied into
    ``folder``, and is put back if the next step fails.
    """

    def __init__(self, group: RankGroup, folder: Path, sharded: bool) -> None:
        self._group, self._folder, self._sharded = group, folder / "replaced_checkpoints", sharded
        self.damaged = self.in_doubt = False
        self._running = True
        self._bad_files: set[str] = set()
        self._copies: dict[str, Path | None] = {}  # A file that did not exist has None.

    def save(
        self, original: Callable[..., None], checkpoint: object, filepath: object, *args: Any, **kwargs: Any
    ) -> None:
        if self.damaged:
            if not self._running or self._holds_good_file(str(filepath)):
                return self._explain(f"{filepath} was not written")
            self._bad_files.add(str(filepath))
        else:
            self._bad_files.discard(str(filepath))
            self._keep_copy(str(filepath))
        original(checkpoint, filepath, *args, **kwargs)

    def _holds_good_file(self, path: str) -> bool:
        def exists() -> bool:
            system, name = fsspec.url_to_fs(path)
            return path not in self._bad_files and system.exists(name)

        with self._group.alone(not self._sharded):  # Sharded ranks must all save, or none may.
            return bool(self._group.gather("a checkpoint's path", exists).get(self._group.present[0]))

    def remove(self, original: Callable[..., None], filepath: object) -> None:
        if self.damaged and str(filepath) not in self._bad_files:
            return self._explain(f"{filepath} was kept")
        self._keep_copy(str(filepath))
        original(filepath)

    def _keep_copy(self, path: str) -> None:
        if self.in_doubt and self._group.rank == 0 and path not in self._copies:
            with self._group.errors.tolerated("keep a copy of a checkpoint"):
                (system, name), self._copies[path] = fsspec.url_to_fs(path), None
                if system.exists(name):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    system.get(name, str(copy := self._folder / str(len(self._copies))), recursive=True)
                    self._copies[path] = copy

    def step_decided(self, passed: bool) -> None:
        if not self.in_doubt:
            return
        copies, self._copies, self.in_doubt = self._copies, {}, False
        with self._group.errors.tolerated("put back a checkpoint", f"Its copy is in {self._folder}."):
            for path, copy in () if passed else copies.items():
                if copy is not None:
                    system, name = fsspec.url_to_fs(path)
                    system.put(f"{copy}/" if copy.is_dir() else str(copy), name, recursive=True)
                    self._explain(f"{path} was put back")
            if any(copies.values()):
                shutil.rmtree(self._folder)

    def close(self) -> None:
        self._running = False
        self.step_decided(passed=True)

    def _explain(self, what: str) -> None:
        if self._group.rank == 0:
            self._group.errors.warn_once(what[-4:], f"{what}, because the model's state is not finite now.")
