"""Lets a file or a flag use release 1's keys, TorchTitan 0.4's own, or both, on TorchTitan 0.4."""

import copy
import dataclasses
import logging
from typing import Any

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import GrainDataLoader
from torchtitan.components.validator import Validator
from torchtitan.config import derive

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.adapters.titan.compat.keys_0_3 import datasets
from torchtitan_monarch.adapters.titan.compat.keys_0_3.batch_keys import BatchKeys
from torchtitan_monarch.adapters.titan.compat.keys_0_3.layer import Layer, no_meaning, parsed
from torchtitan_monarch.adapters.titan.compat.keys_0_3.optimizer_keys import OptimizerKeys
from torchtitan_monarch.adapters.titan.config import fitting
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
    """For one config. See `overlay.Translator`."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe
        self._batch, self._optimizer = BatchKeys(recipe), OptimizerKeys()
        self._compiles: bool | None = None
        self._components = ["model", "loss"]
        self._regions: list[str] | None = None
        self._paths: dict[str, str] = {}
        self._may_mean_validation = False

    def translate(self, config: Any, table: Table) -> Table:
        layer = Layer(table)
        problems: list[str] = []
        for key in GONE:
            with gathering(problems):
                _drop(layer, key)
        for step in (
            self._batch.take,
            lambda layer: self._optimizer.take(config, layer),
            lambda layer: self._switch(config, layer),
            _rename,
            _recast,
            _activations,
            self._compile,
            *(lambda layer, key=key: self._loader(config, layer, key) for key in _LOADERS),
        ):
            with gathering(problems):
                step(layer)
        return {f"refusal {message}": RefusedSetting(message) for message in problems} | layer.table

    def settle(self, config: Any) -> None:
        self._batch.settle(config)
        self._optimizer.settle(config)
        for key, path in self._paths.items():
            if isinstance(loader := _loader_at(config, key), GrainDataLoader.Config):
                dataset = datasets.at_path(key, loader.dataset, path)
                _set_loader(config, key, dataclasses.replace(loader, dataset=dataset))
        config.model = fitting.with_length(config.model, config.training.max_context_length)
        config.model = fitting.with_sharding(config.model, self._recipe.parallelism, config.parallelism)
        fitting.suit_attention_to_loader(config)
        if (regions := self._compile_regions(config.model)) is not None:
            config.model = copy.copy(config.model)
            config.model.local_compile_regions = regions
        if depth := self._recipe.dataloader.num_mtp_layers:  # It is the model's, whichever loader reads.
            config.dataloader = dataclasses.replace(config.dataloader, num_mtp_layers=depth)
        if self._may_mean_validation and self._recipe.validator is None and not layout.validator_of(config):
            logger.warning("[validator] has settings, but is off; set validator.enable = true.")

    def _switch(self, config: Any, layer: Layer) -> None:
        """Release 1's `[checkpoint]` and `[validator]` stay as they are until `enable` says otherwise."""
        if isinstance(own := layer.get("checkpointer"), dict) and layer.get("checkpoint.enable") is None:
            own.setdefault("enable", True)
        if layer.get("validator") is not None:
            self._may_mean_validation = layer.get("validator.enable") is None
        for old, name, stock, switched in (
            ("checkpoint", "checkpointer", CheckpointManager.Config, SwitchedCheckpointer.Config),
            ("validator", "validator", Validator.Config, SwitchedValidator.Config),
        ):
            keys = [key for key in dict.fromkeys((old, name)) if isinstance(layer.get(key), dict)]
            current = getattr(config, name)
            if any(layer.get(f"{key}.{TYPE_KEY}") for key in keys):
                current = NotImplemented
            if keys and current is None:
                setattr(config, name, switched())
            elif keys and type(current) is stock:
                setattr(config, name, derive(current, switched, enable=True))
            elif not isinstance(current, switched):  # The recipe's own class, which has no such key.
                for key in keys:
                    if layer.take(f"{key}.enable", bool) is False:
                        layer.take(key)
                        layer.table[name] = "none"

    def _compile(self, layer: Layer) -> None:
        if (compiles := layer.take("compile.enable", bool)) is not None:
            self._compiles, self._regions = compiles, None
        if (components := layer.take("compile.components", list[str])) is not None:
            self._components = components
        if (regions := layer.take("model.local_compile_regions", list[str])) is not None:
            self._regions = regions
        for name in layer.take_table("compile"):
            raise ConfigError(f"compile.{name} is not a setting; {suggest(name, ['enable', 'components'])}")
        for name in layer.take_table("model"):
            raise ConfigError(
                f"model.{name} can be set only in a recipe; a file has base.flavor, base.hf_model and "
                "model.local_compile_regions."
            )

    def _compile_regions(self, built: Any) -> list[str] | None:
        if self._regions is not None or self._compiles is None:
            return self._regions
        (field,) = (each for each in dataclasses.fields(built) if each.name == "local_compile_regions")
        regions = built.local_compile_regions or field.default_factory()  # type: ignore[operator]
        wanted = self._components if self._compiles else ()
        return [name for name in regions if ("loss" if name == "loss" else "model") in wanted]

    def _loader(self, config: Any, layer: Layer, key: str) -> None:
        if not isinstance(table := layer.get(key), dict) or (loader := _loader_at(config, key)) is None:
            return
        if table.get(TYPE_KEY) == "huggingface":
            del table[TYPE_KEY]
            loader = loader if isinstance(loader, GrainDataLoader.Config) else datasets.default_loader()
        is_grain = isinstance(loader, GrainDataLoader.Config)
        if TYPE_KEY in table:
            is_grain = str(table[TYPE_KEY]).endswith("GrainDataLoader")
        if not is_grain:
            self._paths.pop(key, None)
            if table.get(TYPE_KEY) in ("indexed", "local_text") or hasattr(loader, "infinite"):
                _move(layer, f"{key}.repeat", f"{key}.infinite")
            return
        _move(layer, f"{key}.infinite", f"{key}.repeat")
        if isinstance(name := parsed(table.get("dataset")), str):
            del table["dataset"]
            loader = dataclasses.replace(loader, dataset=datasets.named(key, name))
        if table.get("dataset_path") is not None:
            self._paths.pop(key, None)
            if path := layer.take(f"{key}.dataset_path", str | None):
                self._paths[key] = path
        _set_loader(config, key, loader)


def _drop(layer: Layer, key: str) -> None:
    idle, fix = GONE[key]
    if (value := layer.take(key)) is not None and parsed(value) not in idle:
        raise no_meaning(key, fix)


def _move(layer: Layer, old: str, new: str) -> None:
    if (value := layer.take(old)) is not None:
        layer.put(new, value, old)


def _rename(layer: Layer) -> None:
    for old, new in layout.RENAMED_IN_0_4.items():
        _move(layer, old, new)


def _recast(layer: Layer) -> None:
    if (is_on := layer.take(key := "parallelism.enable_fsdp_symm_mem", bool)) is not None:
        layer.put("parallelism.fsdp_symm_mem_scope", "all" if is_on else None, key)
    if (name := layer.get(key := "parallelism.context_parallel_load_balancer")) in ("headtail", "ptrr"):
        layer.put(key, {TYPE_KEY: layer.take(key)}, key)
    if (name := layer.take("comm.mode", str)) is not None:
        if name not in _COMM_BACKENDS:
            raise no_meaning(f'comm.mode = "{name}"', "see comm.backend")
        layer.put("comm.backend", _COMM_BACKENDS[name], "comm.mode")


def _activations(layer: Layer) -> None:
    if (table := parsed(layer.take(key := "activation_checkpoint"))) is None:
        return
    table = table if isinstance(table, dict) else {TYPE_KEY: table}
    if (name := table.get(TYPE_KEY)) in ("none", "None"):
        return layer.put("activation_remat", "none", key)
    if name is not None:
        if str(name) not in _REMAT_TYPES:
            raise no_meaning(f'{key}.{TYPE_KEY} = "{name}"', 'use "selective", "full" or "none"')
        table[TYPE_KEY] = _REMAT_TYPES[name]
    if table:
        layer.put("activation_remat", table, key)


def _loader_at(config: Any, key: str) -> Any:
    return getattr(config if key == "dataloader" else config.validator, "dataloader", None)


def _set_loader(config: Any, key: str, loader: Any) -> None:
    if key != "dataloader":
        config.validator = config = copy.copy(config.validator)
    config.dataloader = loader
