"""A rank's memory, against its limits."""

from dataclasses import dataclass

_NEARLY_FULL = 0.9


@dataclass(frozen=True)
class Memory:
    """All figures are in bytes. One that is not known is None."""

    process: int | None = None  # This is the rank's resident memory on the host.
    host_used: int | None = None  # This is for the job's control group if that has a limit, and else for the machine.
    host_limit: int | None = None
    device_used: int | None = None  # torch's allocator holds this much.
    device_limit: int | None = None

    @property
    def on_host(self) -> str:
        return _share(self.host_used, self.host_limit)

    @property
    def on_device(self) -> str:
        return _share(self.device_used, self.device_limit)

    @property
    def is_host_nearly_full(self) -> bool:
        return bool(self.host_used and self.host_limit and self.host_used > _NEARLY_FULL * self.host_limit)

    def words(self) -> str:
        """
        >>> Memory(2**29, 2**30, 2**32).words()
        '0.5 GiB in the process; 1.0 of 4.0 GiB on the host'
        """
        parts = {
            "in the process": gibibytes(self.process),
            "on the host": self.on_host,
            "on the device": self.on_device,
        }
        return "; ".join(f"{figure} {place}" for place, figure in parts.items() if figure)


UNKNOWN = Memory()


def gibibytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.1f} GiB"


def _share(used: int | None, limit: int | None) -> str:
    return gibibytes(used) if used is None or limit is None else f"{used / 2**30:.1f} of {gibibytes(limit)}"
