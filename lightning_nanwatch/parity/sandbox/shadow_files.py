"""Routes Python's file functions, and the best-known ones that open files from C, through a ``Shadow``."""

import builtins
import errno
import inspect
import io
import os
import pathlib
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any

from lightning_nanwatch.parity.sandbox.shadow import Shadow
from lightning_nanwatch.utils.imports import arguments_of, intercept, when_imported

_PATH_NAMES = ("path", "file", "filename", "name", "database", "f", "src")
_state = threading.local()


@contextmanager
def _unshadowed() -> Iterator[None]:
    before = getattr(_state, "is_busy", False)
    _state.is_busy = True
    try:
        yield
    finally:
        _state.is_busy = before


class _Routed:
    """Unlike a function, and like the built-in that it replaces, this does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._original = original
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(_state, "is_busy", False):
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Entry:
    """An ``os.DirEntry`` with the path that the caller has spelled."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry = entry
        self.path = os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Entries:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    __enter__ = __iter__

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """Nothing is open."""

    __exit__ = close


class ShadowFiles:
    def __init__(self, folder: str) -> None:
        self._shadow = shadow = Shadow(folder)
        reading = partial(self._with_path, lambda *_, **__: shadow.to_read)
        changing = partial(self._with_path, lambda *_, **__: shadow.to_change)
        routes: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("access", "chdir", "statvfs"), reading),
            **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"), changing),
            **dict.fromkeys(("listxattr", "getxattr", "stat"), partial(self._with_path, self._for_status)),
            **dict.fromkeys(("lstat", "readlink"), partial(self._with_path, lambda *_, **__: shadow.itself)),
            **dict.fromkeys(("mkdir", "mkfifo"), partial(self._with_path, lambda *_, **__: shadow.to_create)),
            **dict.fromkeys(("remove", "unlink"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            "rmdir": self._remove_folder,
            "open": partial(self._with_path, self._for_flags),
            "symlink": self._symlink,
            "link": self._link,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "getcwd": lambda original: shadow.as_seen(original()),
        }
        for name in routes.keys() & vars(os):
            self._route_in_os(name, routes[name])
        opening = _Routed(open, partial(self._with_path, self._for_mode))
        vars(builtins)["open"] = vars(io)["open"] = opening
        intercept(shutil, "rmtree", self._remove_tree)
        if accessor := vars(pathlib).get("_normal_accessor"):  # Python 3.10 has taken its functions by now.
            vars(accessor).update({name: vars(os)[name] for name in routes.keys() & vars(os)}, open=opening)
        self._route_in_libraries(reading, changing)

    @staticmethod
    def _route_in_os(name: str, around: Callable[..., Any]) -> None:
        original = getattr(os, name)
        setattr(os, name, routed := _Routed(original, around))
        for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supporting:
                supporting.add(routed)

    def _route_in_libraries(self, reading: Callable[..., Any], changing: Callable[..., Any]) -> None:
        def second(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = arguments_of(original, *args, **kwargs)
            saved, path = (given.pop(name) for name in list(inspect.signature(original).parameters)[:2])
            return self._with_path(lambda **_: self._shadow.to_overwrite, partial(original, saved), path, **given)

        def method(around: Callable[..., Any]) -> Callable[..., Any]:
            return lambda original, own, *args, **kwargs: around(partial(original, own), *args, **kwargs)

        def database(original: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
            return (original if database == ":memory:" else partial(changing, original))(database, *args, **kwargs)

        with_mode = partial(self._with_path, self._for_mode)
        for module, owner, name, around in (
            ("torch", "", "save", second),
            ("torch", "", "load", reading),
            ("torch", "jit.ScriptModule", "save", method(changing)),
            ("safetensors.torch", "", "save_file", second),
            ("safetensors.torch", "", "load_file", reading),
            ("sqlite3", "", "connect", database),
            ("sqlite3.dbapi2", "", "connect", database),
            ("h5py", "File", "__init__", method(with_mode)),
            ("pyarrow", "", "memory_map", with_mode),
            ("cv2", "", "imwrite", changing),
        ):
            when_imported(module, partial(_route, owner, name, around))

    def _identified(self, path: object, dir_fd: int | None = None) -> str | None:
        if not isinstance(path, (str, bytes, os.PathLike)) or getattr(_state, "is_busy", False):
            return None
        with _unshadowed():
            folder = "" if dir_fd is None else os.path.realpath(f"/proc/self/fd/{dir_fd}")
            return self._shadow.identify(os.path.join(folder, os.fsdecode(path)))

    def _with_path(self, choose: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose first argument is a path. ``choose`` takes the others, and names the translation."""
        if not args and (name := next((each for each in _PATH_NAMES if each in kwargs), None)):
            args = (kwargs.pop(name),)
        known = self._identified(args[0], kwargs.get("dir_fd")) if args and not kwargs.get("opener") else None
        if known is None:
            return original(*args, **kwargs)
        with _unshadowed():
            path = choose(*args[1:], **kwargs)(known)
        is_as_given = path == known and (args[0] == path or not self._is_in_twin(args[0]))
        try:
            return original(args[0] if is_as_given else path, *args[1:], **kwargs)
        except OSError as error:
            error.filename = args[0] if error.filename == path else error.filename
            raise

    def _is_in_twin(self, path: Any) -> bool:
        with _unshadowed():
            whole = os.path.join(os.getcwd(), os.fsdecode(path))
        return self._shadow.as_seen(whole) != whole

    def _for_status(self, *_: object, follow_symlinks: bool = True, **__: object) -> Callable[[str], str]:
        return self._shadow.to_read if follow_symlinks else self._shadow.itself

    def _for_mode(self, mode: str = "r", *_: object, **__: object) -> Callable[[str], str]:
        if "x" in mode or "-" in mode:
            return self._shadow.to_create
        if "w" in mode:
            return self._shadow.to_overwrite
        return self._shadow.to_change if "a" in mode or "+" in mode else self._shadow.to_read

    def _for_flags(self, flags: int, *_: object, **__: object) -> Callable[[str], str]:
        is_writing = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        return self._for_mode("x" if flags & os.O_EXCL else "w" if flags & os.O_TRUNC else "a" if is_writing else "r")

    def _remove(self, original: Callable[..., None], path: Any, **kwargs: Any) -> None:
        if (known := self._identified(path, kwargs.get("dir_fd"))) is None:
            return original(path, **kwargs)
        with _unshadowed():
            self._shadow.remove(known)

    def _remove_folder(self, original: Callable[..., None], path: Any, **kwargs: Any) -> None:
        if (known := self._identified(path, kwargs.get("dir_fd"))) is not None and os.listdir(known):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._remove(original, path, **kwargs)

    def _remove_tree(
        self, original: Callable[..., None], path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        with suppress(*[OSError] * ignore_errors):
            self._remove(lambda path, **_: original(path, ignore_errors, *args, **kwargs), path, **kwargs)

    def _rename(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._identified(src, kwargs.get("src_dir_fd"))
        target = self._identified(dst, kwargs.get("dst_dir_fd"))
        if source == target:
            return original(src, dst, **kwargs) if source is None else None
        with _unshadowed():
            shadow = self._shadow
            if target is not None and os.path.isdir(shadow.itself(target)):
                shadow.remove(target)
            start = os.path.realpath(src) if source is None else shadow.itself(source)
            shadow.move(start, dst if target is None else shadow.to_replace(target))
            if source is not None and shadow.has(source):
                shadow.remove(source)

    def _symlink(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        self._with_path(lambda *_, **__: self._shadow.to_create, partial(original, src), dst, *args, **kwargs)

    def _link(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        def link(source: Any) -> None:
            self._with_path(lambda **_: self._shadow.to_create, partial(original, source), dst, **kwargs)

        self._with_path(lambda: self._shadow.to_change, link, src)

    def _scandir(self, original: Callable[..., Any], path: Any = None) -> Any:
        spelled = os.curdir if path is None else path
        if (known := self._identified(spelled)) is None or isinstance(spelled, bytes):
            return original(spelled)
        with _unshadowed():
            folders = self._shadow.to_list(known)
            if folders == [known] and not self._is_in_twin(spelled) and not self._shadow.has_removed():
                return original(spelled)
            entries = {each.name: each for folder in reversed(folders) for each in list(original(folder))}
            kept = [each for each in entries.values() if self._shadow.has(self._shadow.as_seen(each.path))]
        return _Entries([_Entry(each, os.fspath(spelled)) for each in kept])

    def _listdir(self, original: Callable[..., Any], path: Any = None) -> list[Any]:
        if isinstance(path, int):
            return list(original(path))
        with os.scandir(path) as entries:
            return [each.name for each in entries]


def _route(owner: str, name: str, around: Callable[..., Any], module: object) -> None:
    intercept(attrgetter(owner)(module) if owner else module, name, around)
