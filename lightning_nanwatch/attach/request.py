"""What ``nanwatch run`` tells the processes of its command, and how they answer. It imports no torch."""

import json
import os
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "NANWATCH_RUN"
FUNCTIONS = ("describe_sample", "on_incident")  # These options are given by their import paths.
#: A process notes each of these as it gets there. After "done", the command needs no word on what was not watched.
STAGES = ("python", "torch", "optimizer", "done")
EXITING = "exiting"


class Request(NamedTuple):
    options: dict[str, Any]
    root: str  # The command was started in this folder.
    notes: str  # The processes leave their notes in this temporary folder.
    host: str
    pid: int

    @classmethod
    def received(cls) -> "Request | None":
        return cls(**json.loads(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None

    def encode(self) -> str:
        return json.dumps(self._asdict())

    def arguments(self) -> dict[str, Any]:
        """The options as ``NanWatch`` takes them. This imports the user's functions."""
        return self.options | {
            name: pkgutil.resolve_name(self.options[name]) for name in FUNCTIONS if self.options.get(name)
        }

    @property
    def remote_note(self) -> Path:
        """Another host has another temporary folder, but under srun it shares the folder of the command."""
        return Path(self.root, f".{os.path.basename(self.notes)}")

    def note(self, stage: str) -> None:
        with suppress(OSError):  # The folder is removed once it has served.
            if os.uname().nodename == self.host:
                Path(self.notes, stage).touch()
            elif stage == "done" and os.environ.get("SLURM_PROCID", "0") == "0":
                self.remote_note.touch()
