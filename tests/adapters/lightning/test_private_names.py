"""Every private name of Lightning that the package relies on. An upgrade that drops one fails here, by that name."""

import ast
import re
from operator import attrgetter

import lightning
import pytest
from lightning.fabric import Fabric, wrappers
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric
from torch.utils.data import SequentialSampler

from tests.support.marks import IS_OLD_LIGHTNING
from tests.support.models import Net, batches, loader, make_trainer
from tests.support.ranks import ROOT

#: Each is a path from the trainer, or from one of the other objects that the fixture attaches to it.
PATHS = [
    "_run",
    "_run_stage",
    "_checkpoint_connector.dump_checkpoint",
    "_data_connector._prepare_dataloader",
    "_logger_connector._callback_metrics",
    "fit_loop._can_stop_early",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader._mode",
    "fit_loop._data_fetcher",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._accumulated_batches_reached",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._on_after_fetch",
    "fit_loop.epoch_loop._on_before_fetch",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._results._forked_name",
    "fit_loop.epoch_loop._results._get_cache",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._data_fetcher",
    "fit_loop.epoch_loop.val_loop._results",
    "_logger_connector._progress_bar_metrics",
    "result._forward_cache",
    "lightning_module._compiler_ctx",
    "lightning_module._device",
    "lightning_module._param_requires_grad_state",
    "lightning_module._trainer",
    "precision_plugin._clip_gradients",
    "strategy._lightning_optimizers",
    "fabric_model._forward_module",
    "fabric_model._strategy",
    "fabric_wrappers._in_fabric_backward",
    "ddp._layer_sync",
    "ddp._timeout",
    "call_module._call_and_handle_interrupt",
    "call_module._TunerExitException",
    "setup_module._init_debugging_flags",
    "package.fabric.connector._Connector",
    "package.pytorch.loops._FitLoop",
    "package.pytorch.loops._TrainingEpochLoop",
    "package.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector",
    "package.pytorch.trainer.connectors.callback_connector._CallbackConnector._attach_model_callbacks",
    "package.pytorch.trainer.connectors.logger_connector.result._ResultCollection",
    "model_parallel._data_parallel_size",
    "model_parallel._tensor_parallel_size",
    "cluster._main_port",
    "spawner._start_method",
    "optimizer_module._MockOptimizer",
    "proxy._on_before_step",
    "proxy._optimizer",
    "sampler.dataset._sampler_list",
    "_signal_connector._sigterm_notifier_fn",
]
NAMES = {name for path in PATHS for name in path.split(".") if name.startswith("_")}
PACKAGE = ROOT / "lightning_nanwatch"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    trainer = make_trainer(tmp_path_factory.mktemp("names"), [], logger=False)
    trainer.fit(Net(), loader(batches(0, 1)))
    trainer.ddp, trainer.proxy = DDPStrategy(), trainer.lightning_module.optimizers()
    trainer.result = _ResultMetric(_Metadata("training_step", "loss"), is_tensor=True)
    trainer.fabric_model, trainer.fabric_wrappers = Fabric(accelerator="cpu").setup(Net()), wrappers
    trainer.sampler = DistributedSamplerWrapper(SequentialSampler([0]), num_replicas=1, rank=0)
    trainer.optimizer_module = pytest.importorskip("lightning.pytorch.core.optimizer")
    trainer.call_module = pytest.importorskip("lightning.pytorch.trainer.call")
    trainer.setup_module = pytest.importorskip("lightning.pytorch.trainer.setup")
    trainer.package = lightning
    trainer.model_parallel = ModelParallelStrategy()
    trainer.cluster = LightningEnvironment()
    trainer.spawner = _MultiProcessingLauncher(trainer.ddp)
    return trainer


@pytest.mark.parametrize("path", PATHS)
def test_the_installed_lightning_has(trainer, path):
    owner, _, name = path.rpartition(".")
    if name == "_broadcast_sigterm_tensor" and IS_OLD_LIGHTNING:
        pytest.skip("older releases of Lightning make no such broadcast")
    assert hasattr(attrgetter(owner)(trainer) if owner else trainer, name), f"Lightning no longer has {path}"


def private_names(file):
    """The private attributes that a file reads from other objects than ``self``, or names in a string."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            name = node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) else node.arg if isinstance(node, ast.keyword) else ""
        if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w+", name):
            yield name


def test_the_list_is_what_the_adapter_uses():
    assert {name for file in (PACKAGE / "adapters/lightning").glob("*.py") for name in private_names(file)} - {
        "_getframe"
    } == NAMES


def test_no_other_folder_uses_them():
    others = [file for file in PACKAGE.rglob("*.py") if file.parent.name != "lightning"]
    assert [(file.name, name) for file in others for name in private_names(file) if name in NAMES] == [
        ("distributed.py", "_timeout")  # torch has this name too.
    ]
