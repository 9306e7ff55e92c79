"""Defines a callback for both of Lightning's packages, since each trainer knows only its own ``Callback``."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
else:
    # Importing either package takes over their shared console logger, so the user's choice is put back.
    _chosen = rank_zero.log if sys.modules.keys() & {"lightning", "pytorch_lightning"} else None
    _standalone = import_module("pytorch_lightning")
    _unified = import_module("lightning.pytorch")
    rank_zero.log = _chosen or rank_zero.log

    class EitherCallback(_unified.Callback, _standalone.Callback):
        pass


__all__ = ["EitherCallback"]
