"""This module lets a file or a flag use TorchTitan 0.3's keys, 0.4's, or both, when 0.4 is installed."""

import copy
import dataclasses
import logging
from typing import cast

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import GrainDataLoader
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.validator import Validator
from torchtitan.config import derive
from torchtitan.models.base import BaseModel
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.compat.keys_0_3.layer import Layer, convert, no_meaning, parsed
from torchtitan_monarch.adapters.titan.compat.keys_0_3.names import RENAMED_IN_0_4
from torchtitan_monarch.adapters.titan.compat.keys_0_3.training import BatchKeys, OptimizerKeys
from torchtitan_monarch.adapters.titan.config import catalog, fitting, queries
from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer, SwitchedValidator
from torchtitan_monarch.config.overlay import TYPE_KEY, Table
from torchtitan_monarch.config.problems import RefusedSetting, gathering, suggest
from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)

_LOADERS = ("dataloader", "validator.dataloader")
_WORKERS = "Grain reads on threads, which read_options and num_prefetch_microbatches set"
# Settings that TorchTitan 0.4 lacks: the values at which they did nothing, and what to do about any other.
GONE: dict[str, tuple[tuple[object, ...], str]] = {
    "parallelism.spmd_backend": (("spmd_types",), "remove it, since there is only one backend"),
    "parallelism.context_parallel_ptrr_mask_key": (("none",), "remove it"),
    "debug.moe_force_load_balance": ((False,), "give the model such a router in a recipe"),
    "profiler.trace_post_processor": (("none",), "remove it"),
    "compile.backend": (("inductor",), "remove it"),
    "compile.enable_async_tensor_parallel": ((False,), "apply TorchTitan's transform for it in a recipe"),
    "activation_checkpoint.preserve_rng_state": ((True, False), "remove it"),
    "activation_checkpoint.force_recompute_mm_shapes_by_fqns": (
        (["moe.router.gate"], []),
        "use activation_remat.recompute_regions",
    ),
    **{
        f"{loader}.{name}": (idle, _WORKERS)
        for loader in _LOADERS
        for name, idle in (
            ("num_workers", (0,)),
            ("persistent_workers", (False,)),
            ("pin_memory", (False, True)),
            ("prefetch_factor", ("none",)),
        )
    },
}
_COMM_BACKENDS = {"default": "default", "fake_backend": "fake"}
_REMAT_TYPES = {"selective": "default", "full": "full"}


class KeyTranslator:
    """Lets the layers of one config use TorchTitan 0.3's keys, as an `overlay.Translator`.

    `translate` rewrites each layer in 0.4's keys. A key whose meaning depends on later layers is only noted
    there, and `settle` applies it after the last.
    """

    def __init__(self, recipe: Trainer.Config) -> None:
        self._recipe = recipe
        self._batch = BatchKeys(recipe)
        self._optimizer = OptimizerKeys()
        self._compile = _CompileKeys()
        self._loaders = [_LoaderKeys(key) for key in _LOADERS]
        self._may_mean_validation = False
        """The last layer with a `[validator]` table did not say whether to turn it on."""

    def translate(self, config: Trainer.Config, table: Table) -> Table:
        layer = Layer(table)
        problems: list[str] = []
        for key in GONE:
            with gathering(problems):
                _drop(layer, key)
        with gathering(problems):
            self._batch.take(layer)
        with gathering(problems):
            self._optimizer.take(config, layer)
        with gathering(problems):
            self._take_switches(config, layer)
        for take in (_rename, _convert_values, _convert_activation_checkpoint, self._compile.take):
            with gathering(problems):
                take(layer)
        for loader in self._loaders:
            with gathering(problems):
                loader.take(config, layer)
        return {f"refusal {message}": RefusedSetting(message) for message in problems} | layer.table

    def settle(self, config: Trainer.Config) -> None:
        self._batch.settle(config)
        self._optimizer.settle(config)
        for loader in self._loaders:
            loader.settle(config)
        fitting.fit_model(config, self._recipe)
        self._compile.settle(config)
        if depth := self._recipe.dataloader.num_mtp_layers:  # This is the model's, whichever loader reads.
            config.dataloader = dataclasses.replace(config.dataloader, num_mtp_layers=depth)
        if self._may_mean_validation and self._recipe.validator is None and not queries.validator_of(config):
            logger.warning("[validator] has settings, but is off; set validator.enable = true.")

    def _take_switches(self, config: Trainer.Config, layer: Layer) -> None:
        """Writing 0.4's `[checkpointer]` turns it on. `[checkpoint]` and `[validator]` need `enable`."""
        checkpointer = layer.get("checkpointer")
        if isinstance(checkpointer, dict) and layer.get("checkpoint.enable") is None:
            checkpointer.setdefault("enable", True)
        if layer.get("validator") is not None:
            self._may_mean_validation = layer.get("validator.enable") is None
        _add_switch(
            config,
            layer,
            ("checkpoint", "checkpointer"),
            CheckpointManager.Config,
            SwitchedCheckpointer.Config,
        )
        _add_switch(config, layer, ("validator",), Validator.Config, SwitchedValidator.Config)


def _add_switch(
    config: Trainer.Config, layer: Layer, spellings: tuple[str, ...], stock: type, switched: type
) -> None:
    """Give a component an `enable` key, if the layer has a table for that component.

    `spellings` are the table's names, of which the last is 0.4's.
    """
    name = spellings[-1]
    keys = [key for key in spellings if isinstance(layer.get(key), dict)]
    if not keys:
        return
    current = getattr(config, name)
    keeps_class = not any(layer.get(f"{key}.{TYPE_KEY}") for key in keys)
    if keeps_class and current is None:
        setattr(config, name, switched())
    elif keeps_class and type(current) is stock:
        setattr(config, name, derive(current, switched, enable=True))
    elif not (keeps_class and isinstance(current, switched)):
        # A class of the user's has no such key, so only None can turn it off.
        for key in keys:
            if layer.take_as(f"{key}.enable", bool) is False:
                layer.take(key)
                layer.table[name] = "none"


class _CompileKeys:
    """TorchTitan 0.3 compiles the model, the loss or both, and 0.4 the regions that its model lists."""

    def __init__(self) -> None:
        self._is_enabled: bool | None = None
        self._components = ["model", "loss"]
        self._regions: list[str] | None = None

    def take(self, layer: Layer) -> None:
        if (is_enabled := layer.take_as("compile.enable", bool)) is not None:
            self._is_enabled = is_enabled
            self._regions = None
        if (components := layer.take_as("compile.components", list[str])) is not None:
            self._components = components
        if (regions := layer.take_as("model.local_compile_regions", list[str])) is not None:
            self._regions = regions
        for name in layer.take_table("compile"):
            raise ConfigError(f"compile.{name} is not a setting; {suggest(name, ['enable', 'components'])}")
        for name in layer.take_table("model"):
            raise ConfigError(
                f"model.{name} can be set only in a recipe; a file has base.flavor, base.hf_model and "
                "model.local_compile_regions."
            )

    def settle(self, config: Trainer.Config) -> None:
        regions = self._regions
        if regions is None and self._is_enabled is not None:
            regions = self._regions_of_components(config.model) if self._is_enabled else []
        if regions is not None:
            config.model = copy.copy(config.model)
            config.model.local_compile_regions = regions

    def _regions_of_components(self, model: BaseModel.Config) -> list[str]:
        (field,) = (each for each in dataclasses.fields(model) if each.name == "local_compile_regions")
        regions = model.local_compile_regions or field.default_factory()  # type: ignore[operator]
        return [name for name in regions if ("loss" if name == "loss" else "model") in self._components]


class _LoaderKeys:
    """TorchTitan 0.3's loader has a dataset's name and path, and 0.4's has a tree of configs."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._path: str | None = None
        """`dataset_path`, which also applies to a dataset that a later layer names."""

    def take(self, config: Trainer.Config, layer: Layer) -> None:
        key = self._key
        table = layer.get(key)
        loader = self._get(config)
        if not isinstance(table, dict) or loader is None:
            return
        if table.get(TYPE_KEY) == "huggingface":
            del table[TYPE_KEY]
            if not isinstance(loader, GrainDataLoader.Config):
                loader = catalog.default_loader()
        if TYPE_KEY in table:
            is_grain = str(table[TYPE_KEY]).endswith("GrainDataLoader")
        else:
            is_grain = isinstance(loader, GrainDataLoader.Config)
        if not is_grain:
            self._path = None
            if table.get(TYPE_KEY) in ("indexed", "local_text") or hasattr(loader, "infinite"):
                layer.move(f"{key}.repeat", f"{key}.infinite")
            return
        layer.move(f"{key}.infinite", f"{key}.repeat")
        dataset = parsed(table.get("dataset"))
        if isinstance(dataset, str):
            del table["dataset"]
            loader = dataclasses.replace(loader, dataset=catalog.dataset_named(key, dataset))
        if table.get("dataset_path") is not None:
            path_key = f"{key}.dataset_path"
            self._path = cast(str | None, convert(layer.take(path_key), str | None, path_key))
        self._set(config, loader)

    def settle(self, config: Trainer.Config) -> None:
        loader = self._get(config)
        if self._path and isinstance(loader, GrainDataLoader.Config):
            dataset = catalog.dataset_at_path(self._key, loader.dataset, self._path)
            self._set(config, dataclasses.replace(loader, dataset=dataset))

    def _get(self, config: Trainer.Config) -> BaseDataLoader.Config | None:
        owner = config if self._key == "dataloader" else config.validator
        return getattr(owner, "dataloader", None)

    def _set(self, config: Trainer.Config, loader: BaseDataLoader.Config) -> None:
        if self._key == "dataloader":
            config.dataloader = loader
        else:
            config.validator = copy.copy(config.validator)
            config.validator.dataloader = loader


def _drop(layer: Layer, key: str) -> None:
    """Remove a setting that 0.4 lacks, and refuse it if its value would have had an effect."""
    idle_values, fix = GONE[key]
    value = layer.take(key)
    if value is not None and parsed(value) not in idle_values:
        raise no_meaning(key, fix)


def _rename(layer: Layer) -> None:
    for old, new in RENAMED_IN_0_4.items():
        layer.move(old, new)


def _convert_values(layer: Layer) -> None:
    """Translate the single settings whose values are written in another way in 0.4."""
    key = "parallelism.enable_fsdp_symm_mem"
    is_on = layer.take_as(key, bool)
    if is_on is not None:
        layer.put("parallelism.fsdp_symm_mem_scope", "all" if is_on else None, key)

    key = "parallelism.context_parallel_load_balancer"
    if layer.get(key) in ("headtail", "ptrr"):
        layer.put(key, {TYPE_KEY: layer.take(key)}, key)

    mode = layer.take_as("comm.mode", str)
    if mode is not None:
        if mode not in _COMM_BACKENDS:
            raise no_meaning(f'comm.mode = "{mode}"', "see comm.backend")
        layer.put("comm.backend", _COMM_BACKENDS[mode], "comm.mode")


def _convert_activation_checkpoint(layer: Layer) -> None:
    key = "activation_checkpoint"
    value = parsed(layer.take(key))
    if value is None:
        return
    table: Table = value if isinstance(value, dict) else {TYPE_KEY: value}
    name = table.get(TYPE_KEY)
    if name in ("none", "None"):
        layer.put("activation_remat", "none", key)
        return
    if name is not None:
        if str(name) not in _REMAT_TYPES:
            raise no_meaning(f'{key}.{TYPE_KEY} = "{name}"', 'use "selective", "full" or "none"')
        table[TYPE_KEY] = _REMAT_TYPES[name]
    if table:
        layer.put("activation_remat", table, key)
