"""Reads facts about the machine for a bug report. A fact that cannot be read is left out."""

import os
import platform
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

Facts = dict[str, Any]

_OF_ONE_NODE = {"host", "CUDA_VISIBLE_DEVICES"}


def _readable(readers: dict[str, Callable[[], object]]) -> Facts:
    facts = {}
    for name, read in readers.items():
        with suppress(Exception):
            if (value := read()) is not None:
                facts[name] = value
    return facts


def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def iommu(groups: Path = Path("/sys/kernel/iommu_groups")) -> str:
    """Describe the IOMMU. The domain type ``identity`` is passthrough; ``DMA`` and ``DMA-FQ`` translate addresses."""
    if not any(groups.iterdir()):
        return "off, or hidden from this system"
    types = {file.read_text().strip() for file in groups.glob("*/type")}
    mode = "translating" if any("DMA" in each for each in types) else "on"
    if types == {"identity"}:
        mode = "passthrough"
    return f"{mode} ({', '.join(sorted(types))})" if types else mode


def node_facts(cuda: bool) -> Facts:
    readers: dict[str, Callable[[], object]] = {
        "host": socket.gethostname,
        "system": lambda: f"{platform.system()} {platform.release()}",
        "python": platform.python_version,
        "torch": lambda: str(torch.__version__),
        "iommu": iommu,
    }
    if cuda:
        readers |= {
            "driver": lambda: _nvml().nvmlSystemGetDriverVersion(),
            "cuda": lambda: torch.version.cuda,
            "cudnn": torch.backends.cudnn.version,
            "nccl": lambda: ".".join(map(str, torch.cuda.nccl.version())),
        }
    prefixes = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")
    return _readable(readers) | {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}


def device_facts(device: torch.device) -> Facts:
    if device.type != "cuda":
        return {"name": platform.machine()}
    card: Any = torch.cuda.get_device_properties(device)
    uuid = f"GPU-{card.uuid}"
    facts = {"name": card.name, "uuid": uuid, "memory_mib": card.total_memory >> 20}
    with suppress(Exception):
        facts["bus_id"] = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    with suppress(Exception):
        facts |= card_counters(_nvml(), uuid)
    return facts


def card_counters(nvml: Any, uuid: str) -> Facts:
    """Read a GPU's error counters by UUID, since NVML has its own order and ignores ``CUDA_VISIBLE_DEVICES``."""
    card = nvml.nvmlDeviceGetHandleByUUID(uuid)
    causes = (
        nvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS,
        nvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR,
    )

    def ecc(kind: int) -> int:
        return nvml.nvmlDeviceGetTotalEccErrors(card, kind, nvml.NVML_VOLATILE_ECC)

    return _readable(
        {
            "ecc_corrected": lambda: ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            "ecc_uncorrected": lambda: ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            "retired_pages": lambda: sum(len(nvml.nvmlDeviceGetRetiredPages(card, each)) for each in causes),
            "remapped_rows": lambda: sum(nvml.nvmlDeviceGetRemappedRows(card)[:2]),
        }
    )


def differences(nodes: list[Facts]) -> dict[str, list[Any]]:
    """Each fact that the nodes do not share, with its value on each.

    >>> differences([{"host": "a", "torch": "2.13", "NCCL_ALGO": "Ring"}, {"host": "b", "torch": "2.13"}])
    {'NCCL_ALGO': ['Ring', None]}
    """
    names = sorted({name for node in nodes for name in node} - _OF_ONE_NODE)
    values = {name: [node.get(name) for node in nodes] for name in names}
    return {name: each for name, each in values.items() if len(set(each)) > 1}
