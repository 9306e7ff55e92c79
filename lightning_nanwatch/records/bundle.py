"""The replay bundle: a folder with one ``bundle.pt`` that holds only tensors and plain containers."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

FORMAT = 4
FILE_NAME = "bundle.pt"


class BundleError(ValueError):
    """The bundle is missing, damaged, or does not fit the model."""


@dataclass(frozen=True)
class Bundle:
    incident: dict[str, Any]
    rank: int
    batch: dict[str, Tensor]  # The keys are paths, such as "[1]['boxes']".
    layout: Any  # This describes the containers around those tensors.
    batch_size: int
    arguments: list[Any]  # These are the arguments of the step that follow the batch.
    parameters: dict[str, Tensor]  # This is empty if the parameters would have made the bundle too large.
    buffers: dict[str, Tensor]
    frozen: list[str]  # These parameters took no gradient.
    in_eval_mode: list[str]  # These are names of modules.
    random: dict[str, Any]
    model_class: str
    hyperparameters: dict[str, Any]
    device_type: str
    precision: str
    versions: dict[str, str]
    numbers: dict[str, float] = field(default_factory=dict)  # The run had changed these plain attributes.
    trainer: dict[str, float] = field(default_factory=dict)  # A step may ask its trainer for these lengths.
    stay_on_host: list[str] = field(default_factory=list)  # These tensors were not on the accelerator.
    #: The dtype and the hash of each frozen parameter that was left out. Format 1 has none.
    fingerprints: dict[str, list[Any]] = field(default_factory=dict)

    #: The dataset index at each position, if that was certain. Formats 1 and 2 have neither this nor the next.
    indices: list[int] = field(default_factory=list)
    #: For a spike, its ``quantity`` ("loss" or "grad_norm"), its ``size`` and the usual ``level``.
    spike: dict[str, Any] = field(default_factory=dict)
    #: For an outlier, the loss that its rank got in the run. Formats 1 to 3 have neither this nor the next.
    loss: float | None = None
    #: Each of these arguments of the model was the part of Hydra's config at this key.
    config_keys: dict[str, str] = field(default_factory=dict)

    def write(self, file: IO[bytes]) -> None:
        torch.save({"format": FORMAT, **vars(self)}, file)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Read a bundle from its folder or its file, without running any code from it."""
        file = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise BundleError(f"There is no replay bundle at {path}.")
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
            version = int(stored["format"])
            if version <= FORMAT:
                return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
        except Exception as error:
            raise BundleError(f"{file} is truncated, or is not a replay bundle ({type(error).__name__}).") from error
        raise BundleError(f"{file} has format {version}, and this release reads up to {FORMAT}. Upgrade to open it.")
