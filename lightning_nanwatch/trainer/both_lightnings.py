"""Lightning ships under two names, and each trainer knows only its own ``Callback`` class."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
else:
    # Importing either one points their shared console logger at itself. It stays with the one that the user chose.
    _chosen = rank_zero.log if sys.modules.keys() & {"lightning", "pytorch_lightning"} else None
    _standalone, _unified = import_module("pytorch_lightning"), import_module("lightning.pytorch")
    rank_zero.log = _chosen or rank_zero.log

    class EitherCallback(_unified.Callback, _standalone.Callback):
        pass


__all__ = ["EitherCallback"]
