"""What ``nanwatch parity`` changes in Accelerate and in the Trainer of transformers, and reads from them."""

import os
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.utils.imports import intercept, when_imported

_NOT_OF_MODEL = ("runtime", "per_second", "preparation_time", "total_flos", "epoch", "learning_rate")


def follow(log: Callable[..., None], gpus: int) -> None:
    if not gpus:
        os.environ["ACCELERATE_USE_CPU"] = "true"  # Without this, ranks on the CPU would not meet.

    def of_accelerate(accelerate: Any) -> None:
        def own_log(original: Callable[..., None], own: Any, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if own.is_main_process:
                log(values)

        # It would drop what it takes for padding from the last batch, which is no longer the dataset's last.
        accelerate.state.GradientState.remainder = -1
        intercept(accelerate.Accelerator, "log", own_log)

    def step_end(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        control.should_log = True
        control.should_save = control.should_evaluate = False
        return control

    def on_log(original: Callable[..., Any], own: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> Any:
        """No callback is told, since any of them may be a tracker's."""
        log({name: value for name, value in logs.items() if not name.endswith(_NOT_OF_MODEL)}, "loss" not in logs)
        control.should_log = False
        return control

    def of_trainer(module: Any) -> None:
        def new(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
            def epoch_end(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                control = original(*args, **kwargs)
                control.should_save = False
                control.should_evaluate = trainer.eval_dataset is not None
                return control

            original(trainer, *args, **kwargs)
            trainer.args.load_best_model_at_end = False
            intercept(trainer.callback_handler, "on_epoch_end", epoch_end)

        vars(module)["get_reporting_integration_callbacks"] = lambda *_: []
        intercept(module.Trainer, "__init__", new)
        intercept(module.CallbackHandler, "on_step_end", step_end)
        intercept(module.CallbackHandler, "on_log", on_log)

    when_imported("accelerate", of_accelerate)
    when_imported("transformers.trainer", of_trainer)
