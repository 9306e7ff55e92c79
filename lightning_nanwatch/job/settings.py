"""Compares the ranks' versions, arguments and communication settings, once they have met."""

import hashlib
import os
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version

import torch
import torch.distributed as dist

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks, odd_ones_out
from lightning_nanwatch.records.redaction import redact

_PACKAGES = (
    "lightning",
    "pytorch-lightning",
    "lightning-nanwatch",
    "torchmetrics",
    "numpy",
    "deepspeed",
    "transformers",
)
_VARIABLES = re.compile(r"(TORCH_)?(NCCL|GLOO)_")
_ONLY_FOR_LOGS = re.compile(r"DEBUG|_FILE$|TRACE")
_OF_THE_NODE = re.compile(r"IFNAME|_HCA$|GID_INDEX|HOSTID")
_SECRET_NAME = re.compile(
    r"key|token|secret|pass|pw|auth|cred|sign|cookie|session|licen[sc]e|hook|dsn|pin\b|otp|login|user|account|cert",
    re.I,
)
_NUMBER = r"[-+]?\d{0,9}\.?\d{0,9}(e[-+]?\d{1,3})?"
_PLAIN_WORD = r"[A-Za-z]{1,16}\d{0,4}|\d{1,6}[a-z]?"
#: A value is shown only if it is a number, or is made of plain words as a path or an interface's name is.
_HARMLESS = re.compile(rf"{_NUMBER}|[\^=./~]*({_PLAIN_WORD})([-_./, ]+({_PLAIN_WORD})|:\d{{1,5}}){{0,12}}/?")
_OPTION = re.compile(r"(--[\w.-]+|-[A-Za-z]|[+~]*[A-Za-z_][\w./@-]*(?==))(?:=(.*))?", re.DOTALL)
_ABSENT = "not set"
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Value:
    text: str | None  # This is None if it may be a secret. Only its digest then leaves the process.
    digest: str
    #: These are digests with this rank's numbers taken out, by which `--local_rank=1` is like `--local_rank=0`.
    patterns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    host: str
    pid: int
    parent: int
    gpu: str | None = None  # This is the UUID of the device, under NCCL.
    values: dict[str, Value] = field(default_factory=dict)  # These are the versions and the variables.
    arguments: dict[str, Value] = field(default_factory=dict)


def own_settings(host: str, device: torch.device, numbers: tuple[int, ...], of_loop: Mapping[str, object]) -> Settings:
    """``numbers`` are this rank's global, local and node rank."""
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: _installed(name) for name in _PACKAGES}
    gpu = None
    if device.type == "cuda" and "nccl" in dist.get_backend():
        gpu = str(torch.cuda.get_device_properties(device).uuid)
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    values = {
        name: Value(str(each), _digest(str(each))) for name, each in {**versions, **of_loop}.items() if each != ""
    }
    values |= {name: _value(name, each, numbers) for name, each in os.environ.items() if _VARIABLES.match(name)}
    arguments = {name: _value(name, each, numbers) for name, each in by_option(sys.argv[1:]).items()}
    return Settings(host, os.getpid(), os.getppid(), gpu, values, arguments)


def _installed(package: str) -> str:
    """One rank may have imported a package that another has not, so its metadata is asked."""
    with suppress(PackageNotFoundError):
        return version(package)
    return ""


def by_option(words: list[str]) -> dict[str, str]:
    """Name each argument by its option, or else by its place.

    >>> by_option(["fit", "model.size=3", "--lr", "0.1", "--fast"])
    {'argument 1': 'fit', 'model.size': '3', '--lr': '0.1', '--fast': ''}
    """
    found: dict[str, str] = {}
    option = None
    places = 0
    for word in words:
        named = _OPTION.fullmatch(word)
        # A name is shown, so it must not be a token that happens to begin with a dash or to end in "=".
        is_name = named is not None and _HARMLESS.fullmatch(named[1].lstrip("-+~").replace("@", "."))
        awaits_value = option is not None and (not found[option] or _SECRET_NAME.search(option))
        if named is not None and is_name and (word.startswith("--") or not awaits_value):
            found[named[1]] = " ".join(filter(None, [found.get(named[1]), named[2]]))
            option = named[1] if named[2] is None else None
        elif option is not None:
            found[option] = f"{found[option]} {word}".lstrip()
        else:
            places += 1
            found[f"argument {places}"] = word
    return found


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def _value(name: str, text: str, numbers: tuple[int, ...]) -> Value:
    is_named = not name.startswith("argument ") and len(name) > 2
    is_plain = bool(re.fullmatch(_NUMBER, text)) or (is_named and bool(_HARMLESS.fullmatch(text)))
    is_shown = not text or (is_plain and not _SECRET_NAME.search(name))
    patterns = tuple(_digest(re.sub(rf"(?<![\d.])0*{number}(?!\.?\d)", "\0", text)) for number in numbers)
    return Value((redact(text) or "set") if is_shown else None, _digest(text), patterns)


def _differs(values: Mapping[int, Value | None]) -> bool:
    present = [each for each in values.values() if each is not None]
    if len(present) < len(values):
        return bool(present)
    by_numbering = zip(*((each.digest, *each.patterns) for each in present), strict=True)
    return all(len(set(digests)) > 1 for digests in by_numbering)


def _shown(values: Mapping[int, Value | None]) -> dict[int, str]:
    hidden = list(dict.fromkeys(each.digest for each in values.values() if each is not None and each.text is None))
    return {
        rank: _ABSENT if each is None else each.text or f"hidden value {hidden.index(each.digest) + 1}"
        for rank, each in values.items()
    }


def _is_usual(name: str, values: Mapping[int, str], ranks: Mapping[int, Settings]) -> bool:
    """Whether this variable only affects logs, or names each node's own hardware."""
    on_hosts = {(ranks[rank].host, value) for rank, value in values.items()}
    follows_hosts = len(on_hosts) == len({host for host, _ in on_hosts})
    is_variable = bool(_VARIABLES.match(name))
    return is_variable and bool(_ONLY_FOR_LOGS.search(name) or (_OF_THE_NODE.search(name) and follows_hosts))


def different_settings(ranks: dict[int, Settings]) -> Incident | None:
    # A rank that another has launched has that one's arguments, apart from what the launcher itself adds.
    launchers = {(each.host, each.pid) for each in ranks.values()}
    started = {rank: each.arguments for rank, each in ranks.items() if (each.host, each.parent) not in launchers}
    differences = {}
    for table in ({rank: each.values for rank, each in ranks.items()}, started):
        for name in dict.fromkeys(name for each in table.values() for name in each):
            values = {rank: each.get(name) for rank, each in table.items()}
            if _differs(values):
                differences[name] = _shown(values)
    if not differences:
        return None
    unusual = [name for name, values in differences.items() if not _is_usual(name, values, ranks)]
    names = list(dict.fromkeys([*unusual, *differences]))
    lines = [f"{name}: {by_rank(differences[name])}" for name in names[:_MOST_SHOWN]]
    lines += [f"and {len(names) - _MOST_SHOWN} more"] * (len(names) > _MOST_SHOWN)
    odd = sorted({rank for name in unusual or names for rank in odd_ones_out(differences[name])})
    evidence = Evidence(found="\n".join(lines), remedy="start every node with the same environment and command")
    summary = "The ranks were started with different settings"
    return Incident("launch_mismatch", summary, odd, "warning" if unusual else "note", evidence=evidence)


def shared_gpu(ranks: dict[int, Settings]) -> Incident | None:
    """NCCL refuses two ranks on one GPU. Its error at the first collective does not give the remedy."""
    users: dict[tuple[str, str], list[int]] = {}
    for rank, each in ranks.items():
        if each.gpu is not None:
            users.setdefault((each.host, each.gpu), []).append(rank)
    for (host, gpu), sharing in users.items():
        if len(sharing) > 1:
            return one_gpu(sharing, f"GPU {gpu} of {host}")
    return None


def one_gpu(ranks: list[int], gpu: str) -> Incident:
    evidence = Evidence(
        found=f"{name_ranks(ranks)} use {gpu}, and NCCL needs a GPU for each rank",
        remedy="show each node's tasks all of its GPUs in CUDA_VISIBLE_DEVICES, each once, and set devices to their "
        'number. To share a GPU on purpose, pass process_group_backend="gloo"',
    )
    return Incident("launch_mismatch", "Several ranks have one GPU", ranks, "warning", evidence=evidence)
