"""A copy-on-write view of the file system. All processes of a run share it, since its whole state is on disk."""

import errno
import hashlib
import os
import shutil
from contextlib import suppress
from functools import lru_cache

_NOT_FILES = ("/dev", "/proc", "/sys")
_resolved = lru_cache(maxsize=4096)(os.path.realpath)  # The user's own folders and links stay as they are.


def _is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


class Shadow:
    """Each path has a twin under ``folder``, which takes its place once it is written, and a mark once it is removed.

    The methods take a path from ``identify``, and return the path that the system must be given.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._twins = os.path.join(folder, "files")
        self._marks = os.path.join(folder, "removed")

    def as_seen(self, path: str) -> str:
        return path.removeprefix(self._twins) or os.sep if _is_under(path, self._twins) else path

    def identify(self, path: str) -> str | None:
        """One name for all spellings of a path, or None if the command may use that path as it is."""
        whole = self.as_seen(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        parent, name = os.path.split(whole)
        known = os.path.normpath(os.path.join(self.as_seen(_resolved(parent)), name))
        is_device = any(_is_under(known, each) for each in _NOT_FILES) and not _is_under(known, "/dev/shm")
        return None if is_device or not path or _is_under(known, self._folder) else known

    def _twin(self, path: str) -> str:
        return self._twins + path

    def _mark(self, path: str) -> str:
        return os.path.join(self._marks, hashlib.sha256(os.fsencode(path)).hexdigest())

    def has_removed(self) -> bool:
        return os.path.isdir(self._marks)

    def _is_removed(self, path: str) -> bool:
        """Whether the command has removed the user's own file, or a folder above it."""
        while self.has_removed() and path != os.path.dirname(path):
            if os.path.exists(self._mark(path)):
                return True
            path = os.path.dirname(path)
        return False

    def _followed(self, path: str) -> str:
        """Follow the links at a path's end, since either end of one may have a twin."""
        for _ in range(40):
            if not os.path.islink(link := self.itself(path)):
                break
            path = self.identify(os.path.join(os.path.dirname(path), os.readlink(link))) or os.devnull
        return path

    def itself(self, path: str) -> str:
        twin = self._twin(path)
        if not os.path.lexists(twin):
            return twin if self._is_removed(path) else path
        return path if os.path.isdir(twin) and os.path.isdir(path) and not self._is_removed(path) else twin

    def to_read(self, path: str) -> str:
        found = self.itself(path)
        return self.itself(self._followed(path)) if os.path.islink(found) else found

    def to_list(self, path: str) -> list[str]:
        """The folders whose entries together are this one's. The first has the say."""
        path = self._followed(path)
        found = self.itself(path)
        return [self._twin(path), path] if found == path and os.path.isdir(self._twin(path)) else [found]

    def has(self, path: str) -> bool:
        return os.path.lexists(self.itself(path))

    def to_replace(self, path: str) -> str:
        if not os.path.isdir(self.to_read(os.path.dirname(path))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        os.makedirs(os.path.dirname(twin := self._twin(path)), exist_ok=True)
        return twin

    def to_create(self, path: str) -> str:
        if self.has(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return self.to_replace(path)

    def to_overwrite(self, path: str) -> str:
        return self.to_replace(self._followed(path))

    def to_change(self, path: str) -> str:
        """The twin, with what the file holds."""
        path = self._followed(path)
        twin = self.to_replace(path)
        if self.itself(path) == path and os.path.isdir(path):
            os.makedirs(twin, exist_ok=True)
        elif self.itself(path) == path and os.path.exists(path):
            copy = shutil.copy(path, f"{twin}.{os.getpid()}")
            with suppress(FileExistsError):  # Another rank has been quicker.
                os.link(copy, twin)
            os.remove(copy)
        return twin

    def remove(self, path: str) -> None:
        if not self.has(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if os.path.lexists(path):
            os.makedirs(self._marks, exist_ok=True)
            open(self._mark(path), "w").close()
        if os.path.isdir(twin := self._twin(path)) and not os.path.islink(twin):
            shutil.rmtree(twin)
        elif os.path.lexists(twin):
            os.remove(twin)

    def move(self, source: str, target: str) -> None:
        """Move between two paths of the system, where the source may be the user's own."""
        if _is_under(source, self._folder):
            os.replace(source, target)
        elif os.path.isdir(source) and not os.path.islink(source):
            for folder in reversed(self.to_list(source)):
                shutil.copytree(folder, target, symlinks=True, dirs_exist_ok=True)
        else:
            with suppress(FileNotFoundError):
                os.remove(target)
            shutil.copy2(source, target, follow_symlinks=False)
