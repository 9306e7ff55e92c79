"""Rerunning a ``LightningModule``'s ``training_step``."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from operator import attrgetter
from traceback import walk_stack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric
from typing_extensions import override

from lightning_nanwatch.capture.optimizers import find_optimizers
from lightning_nanwatch.compat.dynamo import is_compiled
from lightning_nanwatch.compat.optimizers import SCALER_SWITCH
from lightning_nanwatch.replay.step_function import WHOLE_CONFIG, StepFunction
from lightning_nanwatch.utils.patches import Patches

#: The lengths that a step may ask its trainer for, which a replay bundle therefore keeps.
LENGTHS = ("max_epochs", "max_steps", "num_training_batches", "estimated_stepping_batches", "accumulate_grad_batches")
#: The callback that saves the config of ``nanwatch fit`` has its path in this attribute.
SAVED_CONFIG = "nanwatch_config"


def unwrap(optimizer: Any) -> Optimizer:
    """The optimizer inside a ``LightningOptimizer``, or any other optimizer as it is."""
    return optimizer._optimizer if "_on_before_step" in vars(optimizer) else optimizer


def optimizer_proxies(trainer: Trainer) -> Sequence[Any]:
    """The ``LightningOptimizer`` for each of the trainer's optimizers."""
    return trainer.strategy._lightning_optimizers


callbacks_of: Callable[[Trainer], list[Any]] = attrgetter("callbacks")


def callbacks_so_far() -> list[Any]:
    """The callbacks of the trainer that is being built, which Lightning does not pass to an entry point."""
    builders = (
        frame.f_locals["self"] for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == "on_trainer_init"
    )
    return next((callbacks_of(each.trainer) for each in builders), [])


def _nothing(*_: Any, **__: Any) -> None:
    pass


class TrainingStep(StepFunction):
    """The module must be attached to a trainer."""

    model: LightningModule

    def __init__(self, model: LightningModule) -> None:
        self.model = model

    def all_optimizers(self) -> list[Optimizer]:
        trainer = self.model.trainer
        return find_optimizers(trainer.optimizers, (self.model, *callbacks_of(trainer)), unwrap)

    def trainable(self) -> dict[str, bool]:
        untoggled: dict[Any, bool] = self.model._param_requires_grad_state  # `toggle_optimizer` fills this.
        return {name: untoggled.get(each, each.requires_grad) for name, each in self.model.named_parameters()}

    def is_compiled(self) -> bool:
        return self.model._compiler_ctx is not None or is_compiled(self.model)

    def isolate(self, on_backward: Callable[[Tensor], None], undo: Patches) -> None:
        model = self.model
        trainer = self.model.trainer

        def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            model.backward(loss, *args, **kwargs)
            on_backward(loss)

        vars(model)["manual_backward"] = manual_backward  # The sandbox puts back the attributes of every module.
        for layer in (each for each in model.modules() if hasattr(each, "log_dict")):
            vars(layer).update(log=_nothing, log_dict=_nothing, print=_nothing, _param_requires_grad_state={})
        undo.callback(setattr, trainer, "should_stop", trainer.should_stop)
        undo.set(trainer, "save_checkpoint", _nothing)
        undo.set(trainer.strategy, "broadcast", lambda value, src=0: value)
        for proxy in optimizer_proxies(trainer):
            undo.set(proxy, "step", unwrap(proxy).step)
        for config in trainer.lr_scheduler_configs:
            undo.set(config.scheduler, "step", _nothing)
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            undo.set(scaler, SCALER_SWITCH, False)

    def run(self, batch: Any, arguments: tuple[Any, ...], on_backward: Callable[[Tensor], None], float32: bool) -> None:
        with nullcontext() if float32 else self.model.trainer.precision_plugin.train_step_context():
            output = self.model.training_step(batch, *arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self.model.automatic_optimization and loss is not None:
            self.model.backward(loss)
            on_backward(loss)

    def describe(self) -> tuple[str, dict[str, Any], dict[str, float]]:
        trainer = self.model.trainer
        # Outside a fit, Lightning would ask the user's code for its training loader to work these out.
        names = LENGTHS if trainer.state.fn == "fit" else ()
        lengths = {name: value for name in names if type(value := getattr(trainer, name)) in (int, float)}
        hyperparameters = self.model.hparams  # Reading one of Hydra's configs would call the user's resolvers.
        return (
            str(trainer.precision),
            dict(hyperparameters) if isinstance(hyperparameters, dict) else {WHOLE_CONFIG: hyperparameters},
            lengths,
        )

    def saved_config(self) -> str | None:
        return next(filter(None, (vars(each).get(SAVED_CONFIG) for each in callbacks_of(self.model.trainer))), None)


class EvaluationStep(TrainingStep):
    """Reruns ``validation_step`` or ``test_step``."""

    def __init__(self, model: LightningModule, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> None:
        super().__init__(model)
        self._failing = failing
        #: If this is set, the module's hooks that begin an evaluation run first, to make what the step expects.
        self.begins_evaluation = False

    @override
    def run(self, batch: Any, arguments: tuple[Any, ...], on_backward: Callable[[Tensor], None], float32: bool) -> None:
        model = self.model
        plugin = self.model.trainer.precision_plugin
        logged = dict[str, Any]()
        vars(model).update(log=lambda name, value, *_, **__: logged.update({name: value}))
        vars(model).update(log_dict=lambda dictionary, *_, **__: logged.update(dictionary.items()))
        for metric in (each for each in model.modules() if isinstance(each, Metric)):
            metric.reset()  # This is the sandbox's copy, which may hold the NaN already.
        is_test = model.trainer.testing
        context = plugin.test_step_context if is_test else plugin.val_step_context
        with torch.no_grad(), nullcontext() if float32 else context():
            if self.begins_evaluation:
                (model.on_test_start if is_test else model.on_validation_start)()
                (model.on_test_epoch_start if is_test else model.on_validation_epoch_start)()
            output = (model.test_step if is_test else model.validation_step)(batch, *arguments)
        for tensor in self._failing(logged, output):
            on_backward(tensor)
