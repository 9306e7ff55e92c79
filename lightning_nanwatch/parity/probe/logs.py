"""Reads what a script logs by hand to TensorBoard, W&B or MLflow."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning_nanwatch.records.user_code import FRAMEWORK, distance
from lightning_nanwatch.utils.imports import intercept, when_imported


def follow_logs(log: Callable[[Mapping[str, Any]], None]) -> None:
    def take(skipped: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each of these functions takes a mapping, or a name and a value, after ``skipped`` other arguments."""
        first, second, *_ = [*args[skipped:], *kwargs.values(), None, None]
        caller = sys._getframe(2)
        is_passed_on = caller.f_globals.get("__name__", "").startswith(("transformers.", "accelerate."))
        if distance(caller.f_code.co_filename) != FRAMEWORK and not is_passed_on:
            log(first if isinstance(first, Mapping) else {first: second})
        return original(*args, **kwargs)

    def of_tensorboard(module: Any) -> None:
        for name in ("add_scalar", "add_scalars"):
            intercept(module.SummaryWriter, name, partial(take, 1))

    def of_mlflow(mlflow: Any) -> None:
        for name in ("log_metric", "log_metrics"):
            intercept(mlflow, name, partial(take, 0))

    def of_wandb(wandb: Any) -> None:
        def init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            run = original(*args, **kwargs)
            intercept(wandb, "log", partial(take, 0))
            intercept(run, "log", partial(take, 0))
            return run

        intercept(wandb, "init", init)

    when_imported("torch.utils.tensorboard", of_tensorboard)
    when_imported("tensorboardX", of_tensorboard)
    when_imported("mlflow", of_mlflow)
    when_imported("wandb", of_wandb)
