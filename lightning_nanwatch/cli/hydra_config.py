"""Builds a model from a config of Hydra's: the one that a run has saved, or one with a list of defaults."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.utils.hydra_run import TARGET, as_written, key_of_class, parts_of
from lightning_nanwatch.utils.nesting import require_shallow
from lightning_nanwatch.utils.patches import Patches


def _text(file: Path) -> str:
    """OmegaConf reads files only as UTF-8, and its own loader is the one that reads ``1e-3`` as a number."""
    content = file.read_bytes()
    text = content.decode(yaml.reader.Reader(content).encoding)
    require_shallow(text)
    return text


def is_hydras(place: str) -> bool:
    """A file that cannot be read is left to the parser of our own configs, which says why."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        config = yaml.safe_load(_text(Path(place)))
        has_targets = any(isinstance(part, dict) and TARGET in part for _, part in parts_of(config))
        is_saved = Path(place).with_name("hydra.yaml").is_file()
        return isinstance(config, dict) and (has_targets or is_saved or "defaults" in config)
    return False


def load(places: list[str]) -> Any:
    """Merge these files, and let ``${hydra:...}`` give what it gave in the run."""
    if find_spec("hydra") is None:
        raise UsageError("this is a config of Hydra's, and Hydra is not installed: pip install hydra-core")
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.utils import setup_globals
    from omegaconf import OmegaConf

    setup_globals()
    configs = []
    for file in map(Path, places):
        try:
            config = OmegaConf.create(_text(file))
            if "defaults" in config:
                with hydra.initialize_config_dir(str(file.resolve().parent), version_base=None):
                    config = hydra.compose(file.name, return_hydra_config=True)
                HydraConfig.instance().set_config(config)
                config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            elif (beside := file.with_name("hydra.yaml")).is_file():
                HydraConfig.instance().cfg = OmegaConf.load(beside)  # type: ignore[assignment]
        except Exception as error:
            raise UsageError(f"{file}: {error}") from error
        configs.append(as_written(config))
    return OmegaConf.merge(*configs)


def build(config: Any, bundle: Bundle, kind: Any, main: ModuleType | None) -> Any:
    """``kind`` is the model's class if the user has named it, and ``main`` is the run's script."""
    from hydra.errors import HydraException
    from hydra.utils import instantiate
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    recorded = bundle.model_class.rpartition(".")[2]
    written = as_written(config)
    key = key_of_class(written, recorded)
    if key is None and kind is None and isinstance(written.get("model"), dict) and TARGET in written["model"]:
        key = "model"
    if key is None and kind is None:
        raise UsageError(f"no `{TARGET}` in the config names {recorded}. Add its class with --model.")
    try:
        parts = {name: OmegaConf.select(config, each) for name, each in bundle.config_keys.items()}
        arguments = bundle.hyperparameters | parts
        if key is None:
            return kind(**arguments)
        part = OmegaConf.select(config, key)
        changes = {"_partial_": True} | ({} if kind is None else {TARGET: kind})
        if any(TARGET in each for each in parts.values() if OmegaConf.is_dict(each)):
            changes["_recursive_"] = False  # The model has got these parts as they are.
        with Patches() as patches:
            if main is not None:
                patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
                sys.modules["__main__"] = main
            return instantiate(part, **changes)(**{name: each for name, each in arguments.items() if name not in part})
    except (HydraException, OmegaConfBaseException, TypeError) as error:
        remedy = "" if main else " If the run's script defines or registers something that it needs, add --script."
        raise UsageError(f"cannot build {recorded} from the config: {error}{remedy}") from error
