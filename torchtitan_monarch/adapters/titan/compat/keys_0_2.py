"""TOML files of TorchTitan 0.1 and 0.2, translated to the native tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from torchtitan_monarch.config import values
from torchtitan_monarch.config.legacy_keys import (
    CONVERTER_TABLES,
    DEFAULTS,
    DEFAULTS_OF_0_1,
    DROPPED,
    MOVED,
    RENAMED,
    SIGNS_OF_0_1,
    UNCHANGED_TABLES,
)
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.config.problems import RefusedSetting, suggest
from torchtitan_monarch.errors import ConfigError

_OPTIMIZER_KEYS = ("name", "lr", "beta1", "beta2", "eps", "weight_decay")
# Flavors that differed only in their attention, which is now flex attention in all of them.
_ATTENTION_SUFFIXES = ("_flex_attn", "_varlen_attn", "_flex", "_varlen")
# The translation reads these itself, so it needs a flag's text as a boolean.
_SWITCHES = (
    "fault_tolerance.enable", "fault_tolerance.should_quantize", "validation.enable", "validation.enabled",
    "float8.enable_float8_linear",
)  # fmt: skip
_REFUSED_MODELS = {
    "llama4": "which TorchTitan 0.3 no longer has; use deepseek_v3 or qwen3",
    "flux": 'whose settings have changed; use [base] module = "flux"',
}


def is_legacy(table: Table) -> bool:
    model = table.get("model")
    return "base" not in table and isinstance(model, dict) and bool(model.keys() & {"name", "flavor"})


def translate(table: Table, flags: Table | None = None) -> tuple[Table, list[str]]:
    """The native form of an old file, and a note for each key that is dropped or changes meaning.

    Settings in `flags` that have an old name are taken out of it and applied first. A setting with no
    translation becomes a `RefusedSetting`, so that it is reported with the mistakes that only the recipe can show.
    """
    new: Table = {}
    notes: list[str] = []
    written = _flatten(table)
    given = _rename(written, new) | _rename(_take_legacy_flags(flags or {}), new)
    is_0_1 = any(sign in written or sign in table for sign in SIGNS_OF_0_1)
    old = DEFAULTS | (DEFAULTS_OF_0_1 if is_0_1 else {}) | given

    if isinstance(converters := old["model.converters"], str):
        old["model.converters"] = values.FlagText(converters)  # 0.1 split a string at its commas.
    for key, default in DEFAULTS.items():
        value, old[key] = old[key], default
        with _refusing(new):
            old[key] = values.convert(value, type(default), key, lambda item, *_: str(item))
    _model(old, new, notes)
    _tokenizer(old, notes)
    _before_0_1(old, new)
    _optimizer(old, new)
    _activation_checkpoint(old, new, notes)
    _fault_tolerance(old, new, notes)
    new["training.disable_cuda_graphs"] = True
    if old.get("validation.enable") is True:
        notes += [
            f"validation.{name} is dropped: validation now uses training.{name}."
            for name in ("local_batch_size", "seq_len")
            if f"validation.{name}" in given
        ]

    for key, value in old.items():
        if key in DROPPED:
            reason = DROPPED[key]
            if reason and key in given:
                notes.append(f"{key} is dropped: {reason}.")
        elif not key.startswith(CONVERTER_TABLES):
            with _refusing(new):
                new[_new_name(key)] = value
    if unused := [key for key in given if key.startswith(CONVERTER_TABLES)]:
        notes.append(f"{', '.join(unused)}: dropped, as they did nothing without model.converters.")
    return _nest(new), notes


def _refuse(new: Table, message: str) -> None:
    new[f"refusal {len(new)}"] = RefusedSetting(message)


@contextmanager
def _refusing(new: Table) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        _refuse(new, str(error))


def _rename(given: Table, new: Table) -> Table:
    """The settings under the names that they had in 0.2.2."""
    renamed: Table = {}
    for key, value in given.items():
        name = RENAMED.get(key, key)
        if renamed.setdefault(name, value) != value:
            both = " and ".join(other for other in given if RENAMED.get(other, other) == name)
            _refuse(new, f"{both} are one setting, with two values; remove one.")
    return renamed


def _new_name(key: str) -> str:
    for old, new in MOVED.items():
        if key == old or key.startswith(f"{old}."):
            return new + key.removeprefix(old)
    if key.partition(".")[0] in UNCHANGED_TABLES or key == "optimizer.implementation":
        return key
    known = [*DEFAULTS, *DROPPED, *MOVED, *UNCHANGED_TABLES, *CONVERTER_TABLES]
    section = key.partition(".")[0]
    sections = {name.partition(".")[0] for name in known}
    if section in sections:
        advice = suggest(key, [name for name in known if name.startswith(f"{section}.")])
    else:
        advice = suggest(section, sections)
    raise ConfigError(f"{key} is not a TorchTitan 0.1 or 0.2 setting; {advice}")


def _model(old: Table, new: Table, notes: list[str]) -> None:
    name, flavor = old.pop("model.name"), old.pop("model.flavor")
    if name in _REFUSED_MODELS:
        _refuse(new, f"model.name is {name}, {_REFUSED_MODELS[name]}.")
        name, flavor = DEFAULTS["model.name"], DEFAULTS["model.flavor"]  # To check the other tables against.
    converters = old.pop("model.converters")
    if old.get("float8.enable_float8_linear") or converters:
        setting = f"model.converters {converters}" if converters else "float8.enable_float8_linear"
        _refuse(
            new,
            f"{setting} is now part of a Python recipe; name one in [base], "
            "such as llama3_debugmodel_float8, or remove the key to train without it.",
        )
    if name == "llama3_ft":
        name = "llama3"
        notes.append("model.name llama3_ft is now llama3: any model can be fault tolerant.")
    plain = next((flavor.removesuffix(end) for end in _ATTENTION_SUFFIXES if flavor.endswith(end)), flavor)
    if plain != flavor:
        notes.append(f"model.flavor {flavor} is now {plain}, with flex attention.")
    else:
        notes.append(
            "model.flavor may change meaning: causal SDPA, which most flavors used, is gone, so "
            "attention stops at document boundaries and losses differ from 0.2."
        )
    new["base.module"], new["base.flavor"] = name, plain
    if old.pop("parallelism.expert_tensor_parallel_degree") != 1:
        _refuse(new, "parallelism.expert_tensor_parallel_degree is gone from TorchTitan 0.3; set it to 1.")


def _tokenizer(old: Table, notes: list[str]) -> None:
    if "model.tokenizer_path" not in old:
        return
    path = old["model.hf_assets_path"] = old.pop("model.tokenizer_path")
    if isinstance(path, str) and path.endswith(".model"):
        # Llama 3's downloads have tokenizer.json at the top, and tiktoken's file in original/.
        folder = PurePath(path).parent
        old["model.hf_assets_path"] = str(folder.parent if folder.name == "original" else folder)
        notes.append(
            "model.tokenizer_path changes meaning: tiktoken's files are no longer read, so "
            f"{old['model.hf_assets_path']} must have the model's tokenizer.json."
        )


def _before_0_1(old: Table, new: Table) -> None:
    """Settings that were gone by 0.1, and live on in vendors' forks."""
    if not str(norm := old.pop("model.norm_type", "rmsnorm")).endswith("rmsnorm"):
        _refuse(new, f'model.norm_type is "{norm}", and the models now have only RMSNorm; remove the key.')
    if old.pop("checkpoint.interval_type", "steps") != "steps":
        _refuse(new, "checkpoint.interval_type is gone; remove it, and give checkpoint.interval in steps.")
    if "optimizer.fused" in old:
        old.setdefault("optimizer.implementation", "fused" if old.pop("optimizer.fused") else "foreach")
    if "metrics.enable_color_printing" in old:
        old.setdefault("metrics.disable_color_printing", not old.pop("metrics.enable_color_printing"))


def _optimizer(old: Table, new: Table) -> None:
    name, lr, beta1, beta2, eps, weight_decay = (old.pop(f"optimizer.{key}") for key in _OPTIMIZER_KEYS)
    if name not in ("Adam", "AdamW"):
        _refuse(new, f'optimizer.name is "{name}"; {suggest(name, ["Adam", "AdamW"])}')
    kwargs = {"lr": lr, "betas": [beta1, beta2], "eps": eps, "weight_decay": weight_decay}
    new["optimizer.param_groups"] = [{"pattern": ".*", "optimizer_name": name, "optimizer_kwargs": kwargs}]


def _activation_checkpoint(old: Table, new: Table, notes: list[str]) -> None:
    prefix = "activation_checkpoint."
    settings = {key.removeprefix(prefix): old.pop(key) for key in list(old) if key.startswith(prefix)}
    mode, option = settings.pop("mode"), str(settings.pop("selective_ac_option", "2"))
    shared = {name: name for name in ("preserve_rng_state", "determinism_check")}
    fqns = "force_recompute_mm_shapes_by_fqns"
    kept = {
        "none": {},
        "full": shared,
        "selective": shared | {f"per_op_sac_{fqns}": fqns},
        "memory_budget": shared
        | {name: name for name in ("memory_budget", "visualize_memory_budget_pareto")},
    }
    if mode not in kept:
        _refuse(new, f'{prefix}mode is "{mode}"; {suggest(mode, kept)}')
        mode = "full"
    new[f"{prefix}type"] = mode.replace("_", "-")
    if mode == "selective" and option != "op":
        notes.append(
            f'{prefix}selective_ac_option "{option}" changes meaning: selective checkpointing is now '
            "always by operator, not by layer."
        )
    known = {"early_stop", "debug"}.union(*kept.values())
    for name, value in settings.items():
        if name not in known:
            advice = suggest(name, [*known, "mode", "selective_ac_option"])
            _refuse(new, f"{prefix}{name} is not a TorchTitan 0.1 or 0.2 setting; {advice}")
        elif name in kept[mode]:
            new[prefix + kept[mode][name]] = value
        else:
            notes.append(f'{prefix}{name} is dropped: mode "{mode}" has no such setting.')


def _fault_tolerance(old: Table, new: Table, notes: list[str]) -> None:
    prefix = "fault_tolerance."
    group_size = 0
    with _refusing(new):
        key = f"{prefix}group_size"
        if group_size := values.convert(old.pop(key, 0), int, key, _unchanged):
            new[f"{prefix}num_replicas"] = group_size
    if (key := f"{prefix}process_group_timeout_ms") in old:
        with _refusing(new):
            milliseconds = values.convert(old.pop(key), int, key, _unchanged)
            new[f"{prefix}collective_timeout_seconds"] = milliseconds / 1000
    if old.pop(f"{prefix}should_quantize", False):
        new[f"{prefix}delta_dtype"] = "int8"
        notes.append(f'{prefix}should_quantize changes meaning: it is now delta_dtype = "int8", not fp8.')
    if old.get(f"{prefix}enable") is not True:
        return
    # 0.2 averaged gradients unless told otherwise, and waited for float32 deltas every five steps.
    old.setdefault(f"{prefix}semi_sync_method", "none")
    if old[f"{prefix}semi_sync_method"] != "none":
        old.setdefault(f"{prefix}sync_steps", 5)
        if f"{prefix}sync_delay_steps" not in old:
            old.setdefault(f"{prefix}fragment_sync_delay", 0)
        new.setdefault(f"{prefix}delta_dtype", "float32")
    if not group_size and f"{prefix}num_replicas" not in old:
        notes.append(f"{prefix}group_size is not set: it is now num_replicas, which is 2 by default.")


def _unchanged(item: Any, *_: object) -> Any:
    return item


def _take_legacy_flags(flags: Table) -> Table:
    flat = _flatten(flags)
    taken = {
        key: value
        for key, value in flat.items()
        if key in DEFAULTS
        or key in DROPPED
        or key in RENAMED
        or key.startswith(("model.", *CONVERTER_TABLES, "activation_checkpoint.selective_ac_option"))
        or key in ("fault_tolerance.enable", "fault_tolerance.group_size", "fault_tolerance.semi_sync_method")
        or key in ("fault_tolerance.process_group_timeout_ms", "fault_tolerance.should_quantize")
        or any(key == moved or key.startswith(f"{moved}.") for moved in MOVED)
    }
    flags.clear()
    flags.update(_nest({key: value for key, value in flat.items() if key not in taken}))
    for key in _SWITCHES:
        if key in taken:
            taken[key] = values.convert(taken[key], bool, key, _unchanged)
    return taken


def _flatten(table: Table, prefix: str = "") -> Table:
    flat: Table = {}
    for name, value in table.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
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
