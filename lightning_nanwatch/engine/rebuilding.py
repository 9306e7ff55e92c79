"""Works out how ``nanwatch replay`` can build a run's model again. If it cannot, the user gets a Python call."""

import inspect
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lightning_nanwatch.replay.packing import is_plain_value
from lightning_nanwatch.replay.step_function import WHOLE_CONFIG
from lightning_nanwatch.utils import hydra_run
from lightning_nanwatch.utils.files import shown
from lightning_nanwatch.utils.tensors import has_values

_MAIN = ("__main__", "__mp_main__")
_ANY_NUMBER_OF = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass
class Recipe:
    """What is known of the arguments that the model was built with."""

    values: dict[str, Any] = field(default_factory=dict)
    config_keys: dict[str, str] = field(default_factory=dict)  # Each of these is the part of Hydra's config at a key.
    missing: set[str] = field(default_factory=set)
    #: These options of the command name the model. There are none if it cannot be built.
    options: list[str] = field(default_factory=list)


def recipe_for(model: nn.Module, hyperparameters: dict[str, Any], fit_config: str | None) -> Recipe:
    """``fit_config`` is the config that ``nanwatch fit`` has saved for this run, if any."""
    kind = type(model)
    file = hydra_run.saved_config()
    config = hydra_run.as_written(sys.modules["omegaconf"].OmegaConf.load(file)) if file else None
    parts = dict(hydra_run.parts_of(config))
    recipe = _arguments(model, hyperparameters, parts)
    key = hydra_run.key_of_class(config, kind.__name__)
    name = _import_name(kind)
    if name is None or not hasattr(model, "training_step"):
        return recipe
    main = _script()
    script = ["--script", _as_module() or shown(main)] if main and (file or _needs_script(kind, main)) else []
    if (
        file
        and (key is not None or recipe.config_keys)
        and recipe.missing.issubset(parts[key] if key is not None else ())
    ):
        recipe.options = ["--model", name, "--config", shown(file), *script]
    elif not recipe.missing:
        recipe.options = ["--model", name, *script]
    elif fit_config is not None:
        recipe.options = ["--config", shown(Path(fit_config))]
    return recipe


def _arguments(model: nn.Module, hyperparameters: dict[str, Any], parts: dict[str, Any]) -> Recipe:
    """Take each argument from the hyperparameters, from Hydra's config or an attribute, or else leave its default."""
    parameters = list(inspect.signature(type(model).__init__).parameters.values())[1:]
    named = {each.name: each.default for each in parameters if each.kind not in _ANY_NUMBER_OF}
    given = {name: value for name, value in hyperparameters.items() if not str(name).startswith("_")}
    if WHOLE_CONFIG in given:
        given = dict.fromkeys(list(named)[:1], given[WHOLE_CONFIG])
    if not any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters):
        given = {name: value for name, value in given.items() if name in named}
    attributes = vars(model)
    recipe = Recipe()
    for name in dict.fromkeys([*named, *given]):
        default = named.get(name, inspect.Parameter.empty)
        value = given.get(name, attributes.get(name, default))
        written = hydra_run.as_written(value)
        key = next((key for key, part in parts.items() if part == written), None)
        if key is not None:
            recipe.config_keys[name] = key
        elif name in given:
            if is_plain_value(value) and not _describes_an_object(value):
                recipe.values[name] = value
            elif value is not default:
                recipe.missing.add(name)
        elif written is not None:
            recipe.missing.add(name)
        elif type(value) in (int, float, bool) and value != default:  # Other attributes may hold secrets.
            recipe.values[name] = value
        elif default is inspect.Parameter.empty or _doubts_default(model, name, default):
            recipe.missing.add(name)
    return recipe


def _doubts_default(model: nn.Module, name: str, default: object) -> bool:
    """Whether the model holds something else under this argument's name, or has no trace of a default size."""
    for held in (vars(model), dict(model.named_children())):
        if name in held:
            return not (held[name] is default or (type(held[name]) in (int, float, str) and held[name] == default))
    if type(default) is not int or default < 2:
        return False
    tensors = filter(has_values, [*model.parameters(), *model.buffers()])
    sizes = {size for each in tensors for size in each.shape}
    for layer in model.modules():
        sizes |= {len([*layer.children()]), *(each for each in vars(layer).values() if type(each) is int)}
    return default not in sizes


def _describes_an_object(value: object) -> bool:
    """``LightningCLI`` saves an argument that is an object as such a dict."""
    return any(isinstance(part, dict) and "class_path" in part for _, part in hydra_run.parts_of(value))


def _script() -> Path | None:
    """The user's program, unless it is a notebook or an installed command."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    script = file and (hydra_run.launch_folder() / file).resolve()
    return (
        script if script and script.suffix == ".py" and not script.is_relative_to(Path(sys.prefix).resolve()) else None
    )


def _as_module() -> str | None:
    """The program's name, if it is part of a package and was run with ``python -m``."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec.name if spec is not None and spec.parent else None


def _needs_script(kind: type, script: Path) -> bool:
    """Whether the model's module lies near the script, where a command in the launch folder would not find it."""
    file = getattr(sys.modules[kind.__module__], "__file__", None)
    if kind.__module__ in _MAIN or file is None or Path(file).is_relative_to(sys.prefix):
        return False
    root = Path(file).resolve().parents[kind.__module__.count(".") + (Path(file).stem == "__init__")]
    return root != hydra_run.launch_folder().resolve() and root.is_relative_to(script.parent.parent)


def _import_name(kind: type) -> str | None:
    """The name by which ``--model`` finds this class, or None if a function or a notebook has defined it."""
    module = sys.modules.get(kind.__module__)
    if getattr(module, kind.__name__, None) is not kind:
        return None
    if kind.__module__ not in _MAIN:
        return f"{kind.__module__}.{kind.__name__}"
    if _as_module():
        return f"{_as_module()}.{kind.__name__}"
    file = getattr(module, "__file__", None)
    return file and f"{file}:{kind.__name__}"


def command(model: nn.Module, recipe: Recipe, folder: Path, on_cpu: bool) -> str:
    """The command, to be run where the program was started, or else the Python call."""
    if recipe.options:
        return shlex.join(["nanwatch", "replay", shown(folder), *recipe.options, *["--device", "cpu"] * on_cpu])
    loss = "" if hasattr(model, "training_step") else ", compute_loss=compute_loss"
    return f"replay_bundle({shown(folder)!r}, model{loss}" + ", device='cpu'" * on_cpu + ")"
