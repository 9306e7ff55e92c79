"""What ``nanwatch parity`` tells the processes of one run. It imports no torch."""

import json
import os
from enum import Enum
from pathlib import Path
from typing import NamedTuple

VARIABLE = "NANWATCH_PARITY"


class Role(str, Enum):
    RANKS = "ranks"  # The command runs as it is. The other runs take their weights and samples from this one.
    ONE = "one"  # One rank gets the ranks' samples together.
    ALONE = "alone"  # One rank makes one update on its own samples, which shows how many batches that takes.
    EVEN = "even"  # The ranks run again, with one rank's padding, and perhaps with synced BatchNorm.


class Order(NamedTuple):
    steps: int = 3
    validation_batches: int = 8
    samples: int | None = None
    devices: int | None = None
    allowed_hosts: tuple[str, ...] = ()
    uses_landlock: bool = True
    role: Role = Role.RANKS
    folder: str = ""  # Nothing outside this is written.
    port: int = 0
    source: str | None = None  # This is the folder of the first run.
    reference: str | None = None  # This is the folder of the run on one rank.
    shares_per_batch: int | None = None  # By default each batch joins one share from every rank.
    syncs_batchnorm: bool = False
    scales_batch_size: bool = False  # A loss that is divided by the loader's batch size is divided by the joined one.
    is_repeat: bool = False

    @classmethod
    def received(cls) -> "Order | None":
        if not os.environ.get(VARIABLE):
            return None
        order = cls(**json.loads(os.environ[VARIABLE]))
        return order._replace(role=Role(order.role))

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @property
    def is_one_rank(self) -> bool:
        return self.role in (Role.ONE, Role.ALONE)

    @property
    def canary(self) -> Path:
        """A process that can write to this file is not under Landlock."""
        return Path(self.folder).with_name("canary")

    def note(self, name: str, text: str = "") -> None:
        """Leave a word for ``nanwatch parity``, which looks for new ones while the command runs."""
        draft = Path(self.folder, f"draft.{os.getpid()}")
        draft.write_text(text)
        draft.replace(Path(self.folder, "notes", name))

    def notes(self) -> dict[str, str]:
        return {each.name: each.read_text() for each in sorted(Path(self.folder, "notes").iterdir())}
