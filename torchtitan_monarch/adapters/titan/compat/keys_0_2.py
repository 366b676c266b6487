"""This module translates the TOML files of TorchTitan 0.1 and 0.2 to 0.3's keys. It does not import torch.

The tables at the top say what became of each setting of 0.2.2, and of the releases before it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from torchtitan_monarch.adapters.titan.compat.keys_0_3.names import key_in_0_4
from torchtitan_monarch.config import values
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.config.problems import RefusedSetting, suggest
from torchtitan_monarch.errors import ConfigError

# 0.2.2's defaults, where the translation needs them or 0.3's differ.
DEFAULTS: Table = {
    "model.name": "llama3",
    "model.flavor": "debugmodel",
    "model.converters": [],
    "profiling.save_traces_folder": "profile_traces",
    "profiling.save_memory_snapshot_folder": "memory_snapshot",
    "optimizer.name": "AdamW",
    "optimizer.lr": 8e-4,
    "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.95,
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0.1,
    "parallelism.expert_tensor_parallel_degree": 1,
    "activation_checkpoint.mode": "selective",
}

# The 0.2.2 name of each setting that had another in 0.1, shortly before it, or on the way to 0.2.
RENAMED = {
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_in_safetensors_format": "checkpoint.last_save_in_hf",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "memory_estimation.enabled": "memory_estimation.enable",
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.warmup_steps": "lr_scheduler.warmup_steps",
    "validation.enabled": "validation.enable",
    **{
        f"training.{name}": f"parallelism.{name}"
        for name in (
            "data_parallel_replicate_degree", "data_parallel_shard_degree", "tensor_parallel_degree",
            "disable_loss_parallel", "fsdp_reshard_after_forward",
        )
    },
    **{
        f"experimental.{name}": f"parallelism.{name}"
        for name in (
            "context_parallel_degree", "context_parallel_rotate_method", "enable_async_tensor_parallel",
            "enable_compiled_autograd", "pipeline_parallel_degree", "pipeline_parallel_schedule",
            "pipeline_parallel_schedule_csv", "pipeline_parallel_split_points",
        )
    },
}  # fmt: skip

# Tables that set up a converter, and do nothing unless `model.converters` names it.
CONVERTER_TABLES = ("quantize.", "float8.", "mx.")

# A file with one of these is older than 0.2, and has the defaults of 0.1 where they differ.
SIGNS_OF_0_1 = (*RENAMED, "float8", "mx", "job.use_for_integration_test")
DEFAULTS_OF_0_1 = {"job.dump_folder": "./torchtitan/outputs", "checkpoint.last_save_model_only": False}

# Old name or table to new, with the same meaning. The first match wins.
MOVED = {
    "job.dump_folder": "dump_folder",
    "job.print_config": "debug.print_config",
    "job.print_args": "debug.print_config",
    "job.save_config_file": "debug.save_config_file",
    "model.hf_assets_path": "hf_assets_path",
    "profiling": "profiler",
    "training.dataset": "dataloader.dataset",
    "training.dataset_path": "dataloader.dataset_path",
    "training.dataloader": "dataloader",
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
    "parallelism.enable_async_tensor_parallel": "compile.enable_async_tensor_parallel",
    "validation.dataset": "validator.dataloader.dataset",
    "validation.dataset_path": "validator.dataloader.dataset_path",
    "validation": "validator",
    "fault_tolerance.fragment_sync_delay": "fault_tolerance.sync_delay_steps",
}

# For the message about an old key in a file that is not translated.
PRESENT_NAMES = MOVED | {old: MOVED.get(later, later) for old, later in RENAMED.items()}
# On TorchTitan 0.4, the old key's table has been renamed by the time that the key is refused.
PRESENT_NAMES |= {key_in_0_4(old): present for old, present in PRESENT_NAMES.items()}

# Their keys keep their names. The last four let an old file turn on what is new.
UNCHANGED_TABLES = (
    "metrics", "lr_scheduler", "training", "parallelism", "checkpoint", "compile", "comm", "debug",
    "fault_tolerance", "monarch", "chaos", "tokenizer", "dataloader",
)  # fmt: skip

_USE_A_RECIPE = "Python extensions now go in a recipe, named in [base]"
_GONE = "TorchTitan 0.3 has no such setting"

# Why each is dropped. None means that the translation has a note of its own.
DROPPED: dict[str, str | None] = {
    "job.description": "it was only a label",
    "job.config_file": "the file is named on the command line",
    "job.use_for_integration_test": "it only marked TorchTitan's own tests",
    "job.save_config_folder": "debug.save_config_file now names the file",
    "job.custom_config_module": _USE_A_RECIPE,
    "experimental.custom_import": _USE_A_RECIPE,
    "experimental.custom_args_module": _USE_A_RECIPE,
    "model.print_after_conversion": _GONE,
    "optimizer.early_step_in_backward": "the optimizer always steps after the backward pass",
    "parallelism.disable_loss_parallel": "the loss is always parallel under tensor parallelism",
    "parallelism.enable_compiled_autograd": _GONE,
    "parallelism.pipeline_parallel_split_points": "see parallelism.module_fqns_per_model_part",
    "parallelism.pipeline_parallel_expert_parallel_overlap": _GONE,
    "parallelism.context_parallel_rotate_method": _GONE,
    "parallelism.expert_parallel_comm_backend": "a recipe now chooses it, and it is the standard one here",
    "checkpoint.enable_ft_dataloader_checkpoints": "every replica's place in the data is always saved",
    "memory_estimation.enable": _GONE,
    "memory_estimation.disable_fake_mode": _GONE,
    "validation.local_batch_size": None,
    "validation.seq_len": None,
    "fault_tolerance.fragment_update_alpha": "the outer step has no such mix",
    "fault_tolerance.module_fqns_per_model_fragment": "fragments are balanced by bytes",
}

_OPTIMIZER_KEYS = ("name", "lr", "beta1", "beta2", "eps", "weight_decay")
# Flavors that differed only in their attention, which is now flex attention in all of them.
_ATTENTION_SUFFIXES = ("_flex_attn", "_varlen_attn", "_flex", "_varlen")
# The translation reads these itself, so it needs a flag's text as a boolean.
_SWITCHES = (
    "fault_tolerance.enable", "fault_tolerance.should_quantize", "validation.enable", "validation.enabled",
    "float8.enable_float8_linear",
)  # fmt: skip
# Flags for these go to the translation, as do those that the tables above name.
_FAULT_TOLERANCE_FLAGS = (
    "fault_tolerance.enable", "fault_tolerance.group_size", "fault_tolerance.semi_sync_method",
    "fault_tolerance.process_group_timeout_ms", "fault_tolerance.should_quantize",
)  # fmt: skip
_REFUSED_MODELS = {
    "llama4": "which TorchTitan 0.3 no longer has; use deepseek_v3 or qwen3",
    "flux": 'whose settings have changed; use [base] module = "flux"',
}


def is_legacy(table: Table) -> bool:
    """Whether a file is TorchTitan 0.1's or 0.2's, which names its model in `[model]` and has no `[base]`."""
    model = table.get("model")
    return "base" not in table and isinstance(model, dict) and bool(model.keys() & {"name", "flavor"})


def translate(table: Table, flags: Table | None = None) -> tuple[Table, list[str]]:
    """Return the native form of an old file, and a note for each key that is dropped or changes meaning.

    Settings in `flags` that have an old name are taken out of it and applied first. A setting with no
    translation becomes a `RefusedSetting`, so that it is reported with the mistakes that only the recipe can
    show.
    """
    return _Translation(table, flags or {}).run()


class _Translation:
    """Each step takes settings out of `_old` and writes `_new`. Both are flat tables, by dotted keys."""

    def __init__(self, table: Table, flags: Table) -> None:
        self._new: Table = {}
        self._notes: list[str] = []
        written = _flatten(table)
        self._given = self._named_as_in_0_2(written) | self._named_as_in_0_2(_take_legacy_flags(flags))
        is_0_1 = any(sign in written or sign in table for sign in SIGNS_OF_0_1)
        defaults = DEFAULTS | DEFAULTS_OF_0_1 if is_0_1 else DEFAULTS
        self._old: Table = defaults | self._given

    def run(self) -> tuple[Table, list[str]]:
        self._convert_types()
        self._model()
        self._tokenizer()
        self._before_0_1()
        self._optimizer()
        self._activation_checkpoint()
        self._fault_tolerance()
        self._new["training.disable_cuda_graphs"] = True
        self._validation()
        self._remaining_keys()
        return _nest(self._new), self._notes

    def _refuse(self, message: str) -> None:
        self._new[f"refusal {len(self._new)}"] = RefusedSetting(message)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._refuse(str(error))

    def _named_as_in_0_2(self, given: Table) -> Table:
        """Return the settings under the names that they had in 0.2.2."""
        renamed: Table = {}
        for key, value in given.items():
            name = RENAMED.get(key, key)
            if renamed.setdefault(name, value) != value:
                both = " and ".join(other for other in given if RENAMED.get(other, other) == name)
                self._refuse(f"{both} are one setting, with two values; remove one.")
        return renamed

    def _convert_types(self) -> None:
        """Give the settings that the translation reads the types of their defaults."""
        old = self._old
        if isinstance(old["model.converters"], str):
            # 0.1 split a string at its commas, as we split a flag.
            old["model.converters"] = values.FlagText(old["model.converters"])
        for key, default in DEFAULTS.items():
            try:
                old[key] = values.convert(old[key], type(default), key, lambda item, *_: str(item))
            except ConfigError as error:
                self._refuse(str(error))
                old[key] = default

    def _model(self) -> None:
        old = self._old
        name = old.pop("model.name")
        flavor = old.pop("model.flavor")
        if name in _REFUSED_MODELS:
            self._refuse(f"model.name is {name}, {_REFUSED_MODELS[name]}.")
            # The other tables are then checked against the default model.
            name = DEFAULTS["model.name"]
            flavor = DEFAULTS["model.flavor"]
        converters = old.pop("model.converters")
        if old.get("float8.enable_float8_linear") or converters:
            setting = f"model.converters {converters}" if converters else "float8.enable_float8_linear"
            self._refuse(
                f"{setting} is now part of a Python recipe; name one in [base], "
                "such as llama3_debugmodel_float8, or remove the key to train without it."
            )
        if name == "llama3_ft":
            name = "llama3"
            self._notes.append("model.name llama3_ft is now llama3: any model can be fault tolerant.")
        plain = next(
            (flavor.removesuffix(end) for end in _ATTENTION_SUFFIXES if flavor.endswith(end)), flavor
        )
        if plain != flavor:
            self._notes.append(f"model.flavor {flavor} is now {plain}, with flex attention.")
        else:
            self._notes.append(
                "model.flavor may change meaning: causal SDPA, which most flavors used, is gone, so "
                "attention stops at document boundaries and losses differ from 0.2."
            )
        self._new["base.module"] = name
        self._new["base.flavor"] = plain
        if old.pop("parallelism.expert_tensor_parallel_degree") != 1:
            self._refuse(
                "parallelism.expert_tensor_parallel_degree is gone from TorchTitan 0.3; set it to 1."
            )

    def _tokenizer(self) -> None:
        if "model.tokenizer_path" not in self._old:
            return
        path = self._old.pop("model.tokenizer_path")
        if isinstance(path, str) and path.endswith(".model"):
            # Llama 3's downloads have tokenizer.json at the top, and tiktoken's file in original/.
            folder = PurePath(path).parent
            path = str(folder.parent if folder.name == "original" else folder)
            self._notes.append(
                "model.tokenizer_path changes meaning: tiktoken's files are no longer read, so "
                f"{path} must have the model's tokenizer.json."
            )
        self._old["model.hf_assets_path"] = path

    def _before_0_1(self) -> None:
        """These settings were gone by 0.1, and live on in vendors' forks."""
        old = self._old
        norm = old.pop("model.norm_type", "rmsnorm")
        if not str(norm).endswith("rmsnorm"):
            self._refuse(
                f'model.norm_type is "{norm}", and the models now have only RMSNorm; remove the key.'
            )
        if old.pop("checkpoint.interval_type", "steps") != "steps":
            self._refuse(
                "checkpoint.interval_type is gone; remove it, and give checkpoint.interval in steps."
            )
        if "optimizer.fused" in old:
            old.setdefault("optimizer.implementation", "fused" if old.pop("optimizer.fused") else "foreach")
        if "metrics.enable_color_printing" in old:
            old.setdefault("metrics.disable_color_printing", not old.pop("metrics.enable_color_printing"))

    def _optimizer(self) -> None:
        name, lr, beta1, beta2, eps, weight_decay = (
            self._old.pop(f"optimizer.{key}") for key in _OPTIMIZER_KEYS
        )
        if name not in ("Adam", "AdamW"):
            self._refuse(f'optimizer.name is "{name}"; {suggest(name, ["Adam", "AdamW"])}')
        kwargs = {"lr": lr, "betas": [beta1, beta2], "eps": eps, "weight_decay": weight_decay}
        self._new["optimizer.param_groups"] = [
            {"pattern": ".*", "optimizer_name": name, "optimizer_kwargs": kwargs}
        ]

    def _activation_checkpoint(self) -> None:
        prefix = "activation_checkpoint."
        keys = [key for key in self._old if key.startswith(prefix)]
        settings = {key.removeprefix(prefix): self._old.pop(key) for key in keys}
        mode = settings.pop("mode")
        option = str(settings.pop("selective_ac_option", "2"))
        shared = {name: name for name in ("preserve_rng_state", "determinism_check")}
        budget = {name: name for name in ("memory_budget", "visualize_memory_budget_pareto")}
        fqns = "force_recompute_mm_shapes_by_fqns"
        # For each mode, the new name of each setting that it has.
        kept = {
            "none": {},
            "full": shared,
            "selective": shared | {f"per_op_sac_{fqns}": fqns},
            "memory_budget": shared | budget,
        }
        if mode not in kept:
            self._refuse(f'{prefix}mode is "{mode}"; {suggest(mode, kept)}')
            mode = "full"
        self._new[f"{prefix}type"] = mode.replace("_", "-")
        if mode == "selective" and option != "op":
            self._notes.append(
                f'{prefix}selective_ac_option "{option}" changes meaning: selective checkpointing is now '
                "always by operator, not by layer."
            )
        known = {"early_stop", "debug"}.union(*kept.values())
        for name, value in settings.items():
            if name not in known:
                advice = suggest(name, [*known, "mode", "selective_ac_option"])
                self._refuse(f"{prefix}{name} is not a TorchTitan 0.1 or 0.2 setting; {advice}")
            elif name in kept[mode]:
                self._new[prefix + kept[mode][name]] = value
            else:
                self._notes.append(f'{prefix}{name} is dropped: mode "{mode}" has no such setting.')

    def _fault_tolerance(self) -> None:
        old = self._old
        new = self._new
        prefix = "fault_tolerance."
        group_size = self._take_integer(f"{prefix}group_size")
        if group_size:
            new[f"{prefix}num_replicas"] = group_size
        milliseconds = self._take_integer(f"{prefix}process_group_timeout_ms")
        if milliseconds is not None:
            new[f"{prefix}collective_timeout_seconds"] = milliseconds / 1000
        if old.pop(f"{prefix}should_quantize", False):
            new[f"{prefix}delta_dtype"] = "int8"
            self._notes.append(
                f'{prefix}should_quantize changes meaning: it is now delta_dtype = "int8", not fp8.'
            )
        if old.get(f"{prefix}enable") is not True:
            return
        # 0.2 averaged gradients unless told otherwise, and waited for float32 deltas every five steps.
        old.setdefault(f"{prefix}semi_sync_method", "none")
        if old[f"{prefix}semi_sync_method"] != "none":
            old.setdefault(f"{prefix}sync_steps", 5)
            if f"{prefix}sync_delay_steps" not in old:
                old.setdefault(f"{prefix}fragment_sync_delay", 0)
            new.setdefault(f"{prefix}delta_dtype", "float32")
        else:
            for name, table in (("fragment_sync_delay", old), ("num_fragments", old), ("delta_dtype", new)):
                if table.pop(f"{prefix}{name}", None) is not None:
                    self._notes.append(f"{prefix}{name} is dropped: it needs a semi_sync_method.")
        if not group_size and f"{prefix}num_replicas" not in old:
            self._notes.append(
                f"{prefix}group_size is not set: it is now num_replicas, which is 2 by default."
            )

    def _take_integer(self, key: str) -> int | None:
        """Remove a setting and return it. The result is None if the setting is absent or refused."""
        if key in self._old:
            with self._refusing():
                number = values.convert(self._old.pop(key), int, key, _unchanged)
                assert isinstance(number, int)
                return number
        return None

    def _validation(self) -> None:
        if self._old.get("validation.enable") is not True:
            return
        for name in ("local_batch_size", "seq_len"):
            if f"validation.{name}" in self._given:
                self._notes.append(f"validation.{name} is dropped: validation now uses training.{name}.")

    def _remaining_keys(self) -> None:
        """Rename or drop every setting that no other step has taken."""
        for key, value in self._old.items():
            if key in DROPPED:
                reason = DROPPED[key]
                if reason and key in self._given:
                    self._notes.append(f"{key} is dropped: {reason}.")
            elif not key.startswith(CONVERTER_TABLES):
                with self._refusing():
                    self._new[_new_name(key)] = value
        if unused := [key for key in self._given if key.startswith(CONVERTER_TABLES)]:
            self._notes.append(f"{', '.join(unused)}: dropped, as they did nothing without model.converters.")


def _new_name(key: str) -> str:
    for old, new in MOVED.items():
        if _is_within(key, old):
            return new + key.removeprefix(old)
    section = key.partition(".")[0]
    if section in UNCHANGED_TABLES or key == "optimizer.implementation":
        return key
    known = [*DEFAULTS, *DROPPED, *MOVED, *UNCHANGED_TABLES, *CONVERTER_TABLES]
    sections = {name.partition(".")[0] for name in known}
    if section in sections:
        advice = suggest(key, [name for name in known if name.startswith(f"{section}.")])
    else:
        advice = suggest(section, sections)
    raise ConfigError(f"{key} is not a TorchTitan 0.1 or 0.2 setting; {advice}")


def _is_within(key: str, table_or_key: str) -> bool:
    return key == table_or_key or key.startswith(f"{table_or_key}.")


def _unchanged(item: object, *_: object) -> object:
    return item


def _take_legacy_flags(flags: Table) -> Table:
    """Remove the flags that the translation must see, and return them as a flat table."""
    flat = _flatten(flags)
    taken = {key: value for key, value in flat.items() if _is_legacy_flag(key)}
    flags.clear()
    flags.update(_nest({key: value for key, value in flat.items() if key not in taken}))
    for key in _SWITCHES:
        if key in taken:
            taken[key] = values.convert(taken[key], bool, key, _unchanged)
    return taken


def _is_legacy_flag(key: str) -> bool:
    if any(key in names for names in (DEFAULTS, DROPPED, RENAMED, _FAULT_TOLERANCE_FLAGS)):
        return True
    if key.startswith(("model.", *CONVERTER_TABLES, "activation_checkpoint.selective_ac_option")):
        return True
    return any(_is_within(key, moved) for moved in MOVED)


def _flatten(table: Table, prefix: str = "") -> Table:
    flat: Table = {}
    for name, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _nest(flat: Table) -> Table:
    table: Table = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = table
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise ConfigError(f"{key} treats {parent} as a table, and it is not one; remove the key.")
        node[name] = value
    return table
