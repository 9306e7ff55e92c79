"""Keeps a good checkpoint from being replaced by a bad one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_nanwatch.capture.events import CheckpointComing, Events, StepDropped, UpdateAllowed, on_event
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.engine.capabilities import Checkpoints
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.damage import Damage
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.utils.files import remove, replacing, unused
from lightning_nanwatch.utils.patches import Patches


class TrainerCheckpoints(Checkpoints):
    """``patches`` are undone when the loop returns, and ``lasting`` after the callbacks have handled any exception."""

    def __init__(self, trainer: Trainer, sharded: bool, patches: Patches, lasting: Patches) -> None:
        self._trainer = trainer
        self._sharded = sharded
        self._patches = patches
        self._lasting = lasting

    @override
    def protect(self, group: RankGroup, folder: Path, damage: Damage, events: Events) -> None:
        def save_checkpoint(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            events.emit(CheckpointComing())
            original(*args, **kwargs)

        guard = CheckpointGuard(group, folder, damage, self._sharded)
        events.add(guard)
        self._patches.callback(guard.close)
        self._patches.wrap(self._trainer, "save_checkpoint", save_checkpoint)
        self._lasting.wrap(self._trainer.strategy, "save_checkpoint", guard.save)
        self._lasting.wrap(self._trainer.strategy, "remove_checkpoint", guard.remove)

    @override
    def save(self, path: Path) -> None:
        # `trainer.save_checkpoint` ends in a barrier, where the others would wait for ever if rank 0's disk failed.
        strategy = self._trainer.strategy
        type(strategy).save_checkpoint(strategy, self._trainer._checkpoint_connector.dump_checkpoint(False), path)


class CheckpointGuard:
    """The strategy's ``save_checkpoint`` and ``remove_checkpoint`` are routed through it.

    It outlives the run, because ``ModelCheckpoint(save_on_exception=True)`` saves after the run has stopped.

    A spoiled buffer may be a harmless statistic, so checkpoints that hold one are written as usual. But each sound file
    that they replace is first copied into ``folder``, where it stays until there is a newer sound one. It is put back
    if the very next step fails.
    """

    def __init__(self, group: RankGroup, folder: Path, damage: Damage, sharded: bool) -> None:
        self._group = group
        self._folder = folder / "last_sound_checkpoints"
        self._damage = damage
        self._sharded = sharded

        self._running = True
        self._bad_files: set[str] = set()
        self._spoiled_files: set[str] = set()
        self._latest_is_spoiled = False
        self._copies: dict[str, Path] = {}
        self._just_replaced: list[str] = []

    def save(self, original: Callable[..., None], checkpoint: Any, filepath: object, *args: Any, **kwargs: Any) -> None:
        path = str(filepath)
        if self._damage.is_in_state:
            if not self._running or self._holds_good_file(path):
                return self._explain(f"{filepath} was not written")
            self._bad_files.add(path)
            return original(checkpoint, filepath, *args, **kwargs)
        self._bad_files.discard(path)
        self._latest_is_spoiled = not self._damage.spoiled_buffers.isdisjoint(checkpoint.get("state_dict", ()))
        self._keep_copy(path)
        original(checkpoint, filepath, *args, **kwargs)
        if self._latest_is_spoiled:
            self._spoiled_files.add(path)
        else:
            self._spoiled_files.discard(path)
            self._discard_copies(list(self._copies))

    def _holds_good_file(self, path: str) -> bool:
        def exists() -> bool:
            system, name = fsspec.url_to_fs(path)
            return path not in self._bad_files and system.exists(name)

        with self._group.alone(not self._sharded):  # Sharded ranks must all save, or none may.
            return bool(self._group.gather("a checkpoint's path", exists).get(self._group.present[0]))

    def remove(self, original: Callable[..., None], filepath: object) -> None:
        if self._damage.is_in_state and str(filepath) not in self._bad_files:
            return self._explain(f"{filepath} was kept")
        self._keep_copy(str(filepath))
        original(filepath)
        self._spoiled_files.discard(str(filepath))

    def _keep_copy(self, path: str) -> None:
        if not self._latest_is_spoiled or self._group.rank or path in self._spoiled_files:
            return
        with self._group.errors.tolerated("keep a copy of a checkpoint"):
            system, name = fsspec.url_to_fs(path)
            if system.exists(name):
                copy = unused(self._folder / Path(name).name)
                with replacing(copy) as scratch:
                    system.get(name, str(scratch), recursive=True)
                self._copies[path] = copy
                self._just_replaced.append(path)
                spoiled = listed(sorted(self._damage.spoiled_buffers), 3)
                logger.info(
                    plain(f"NanWatch: {spoiled} is not finite now, so the last sound checkpoint is kept as {copy}")
                )

    def _discard_copies(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(OSError):
                remove(self._copies.pop(path))
                self._folder.rmdir()
        self._just_replaced = []

    @on_event
    def _step_decided(self, event: UpdateAllowed | StepDropped) -> None:
        if not self._just_replaced:
            return
        passed = isinstance(event, UpdateAllowed) and event.update.step.sound
        paths = self._just_replaced
        self._just_replaced = []
        with self._group.errors.tolerated("put back a checkpoint", f"Its copy is in {self._folder}."):
            for path in () if passed else paths:
                self._put_back(path)
                self._discard_copies([path])

    def _put_back(self, path: str) -> None:
        """Copy it beside its place first, so that a full disk truncates nothing."""
        (system, name) = fsspec.url_to_fs(path)
        copy = self._copies[path]
        scratch = f"{name}.part"
        try:
            system.put(f"{copy}/" if copy.is_dir() else str(copy), scratch, recursive=True)
            if system.exists(name):
                system.rm(name, recursive=True)
            system.mv(scratch, name, recursive=True)
        finally:
            if system.exists(scratch):
                system.rm(scratch, recursive=True)
        self._spoiled_files.discard(path)
        self._explain(f"{path} was put back")

    def close(self) -> None:
        self._running = False

    def _explain(self, what: str) -> None:
        if self._group.rank == 0:
            self._group.errors.warn_once(what[-4:], f"{what}, because the model's state is not finite now.")
