"""Where a run's incidents and curves go."""

import os
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

_RUN = re.compile(r"run_\d{8}-\d{6}_[0-9a-f]{6}")


@dataclass(frozen=True)
class Folders:
    incidents: Path
    curves: str  # This may be remote.
    is_asked_for: bool = True  # If it is not, nothing is written until there is a warning or an error.

    def given(self, dirpath: str | os.PathLike | None, is_asked_for: bool) -> "Folders":
        """Apply the user's options. Curves stay in a TensorBoard logger's folder, and otherwise follow ``dirpath``."""
        if dirpath is None:
            return replace(self, is_asked_for=self.is_asked_for or is_asked_for)
        incidents = Path(dirpath).expanduser().absolute()
        return Folders(incidents, str(incidents) if self.curves == str(self.incidents) else self.curves)

    def way_to_curves(self) -> str | None:
        """The relative path from the incidents to local curves that lie neither with them nor just above."""
        if "://" not in self.curves:
            with suppress(ValueError):  # Windows has no such path between drives.
                way = os.path.relpath(os.path.realpath(self.curves), os.path.realpath(self.incidents))
                return None if way in (os.curdir, os.pardir) else way
        return None


def in_log_folder(folder: str, has_curves: bool) -> Folders:
    """The folders for a logger that gives each run a folder of its own."""
    # The incident log needs a file system that can append and rename, so a remote folder does not get it.
    incidents = new_run("").incidents if "://" in folder else Path(folder, "nanwatch").absolute()
    return Folders(incidents, folder if has_curves else str(incidents))


def new_run(root: str, is_asked_for: bool = True) -> Folders:
    """A folder under ``root`` that no other run has. It is not made yet."""
    name = f"run_{time.strftime('%Y%m%d-%H%M%S')}_{uuid.uuid4().hex[:6]}"
    folder = Path("" if "://" in root else root, "nanwatch", name).absolute()
    return Folders(folder, str(folder), is_asked_for)


def is_run_folder(path: Path) -> bool:
    return bool(_RUN.fullmatch(path.name))
