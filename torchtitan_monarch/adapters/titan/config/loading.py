"""This module makes a job's config: the recipe, then each TOML file laid over it, then the flags.

`resolve` reads the files and flags into layers, which needs no torch. `ConfigSource.build` calls the recipe
that `[base]` names and applies the layers. `_build_for_nodes` runs that on a host that may lack the GPUs
which the recipe asks about.
"""

from __future__ import annotations

import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from torchtitan_monarch import rocm
from torchtitan_monarch.adapters.titan import installed, patches
from torchtitan_monarch.adapters.titan.compat import keys_0_2, replaced_on_0_3
from torchtitan_monarch.adapters.titan.config import checks, deferred, queries
from torchtitan_monarch.config import files, overlay
from torchtitan_monarch.config import flags as flag_syntax
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.config.problems import ConfigErrors, messages_of, suggest
from torchtitan_monarch.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.adapters.titan.config import JobConfig
    from torchtitan_monarch.adapters.titan.patches.gpu_questions import StandIn

logger = logging.getLogger(__name__)

FLAGS = "command line"
MAX_FILES = 16
PACKAGE = "torchtitan_monarch"
OUR_RECIPES = "torchtitan_monarch.recipes.quickstart"

# A module is imported once, so a second job of this process would not hear it ask about the GPU.
_asked_on_import: set[str | None] = set()


@dataclass(kw_only=True, slots=True)
class BaseConfig:
    """The `[base]` table names what a TOML file is laid over: a Python recipe, or another file."""

    module: str | None = None
    """Where the recipe is: a TorchTitan model such as `llama3`, `torchtitan_monarch`, or a module
    of your own, importable from the working directory. Leave it out to build on a TOML file."""

    config: str | None = None
    """The recipe's function. With no `module`, a TOML file, by its path from this one or its
    shipped name. Leave it out to start from TorchTitan's defaults and `flavor`."""

    flavor: str | None = None
    """Replace the recipe's model with another size of it, such as `1B`."""

    hf_model: str | None = None
    """Start from this Hugging Face Llama or Qwen3 model, by its name on the Hub or its folder. It gives
    the job its shape, its weights and its tokenizer."""

    asks_about_gpu: bool = False
    """On a cluster, have each rank build the recipe for its own GPU. A recipe that asks torch gets this
    by itself; set it for one that asks another way, such as through `amd-smi`."""


def resolve(name_or_path: str, flags: list[str], extend: Callable[..., JobConfig]) -> JobConfig:
    """Return the config of a TOML file and flags. `extend` is `plugin.with_fault_tolerance`."""
    layers, base = _read_layers(name_or_path, flags)
    for _, table in layers:
        _make_initial_path_absolute(table)
    # Up to here nothing has imported torch, so a broken file is refused at once.
    return _build_for_nodes(ConfigSource(base, layers, extend))


def check_syntax(name_or_path: str, flags: list[str]) -> None:
    """Refuse what `resolve` would refuse before it imports torch."""
    _read_layers(name_or_path, flags)


def resolved_job(config: JobConfig) -> str:
    """Return every setting that has a value as TOML, under a comment that names the model."""
    from torchtitan_monarch.config import render

    return f"# Model: {queries.model_title(config)}\n{render.settings(config)}"


# Reading the files.


def _read_layers(name_or_path: str, flags: list[str]) -> tuple[list[tuple[str, Table]], BaseConfig]:
    """Follow the chain of files. Return every (source, table), weakest first, and the recipe under them."""
    with overlay.naming(FLAGS):
        flag_table = flag_syntax.parse(flags)
    path = files.find(name_or_path)
    layers = [(FLAGS, flag_table)]
    bases = [(FLAGS, _take_base(FLAGS, flag_table))]
    chain: list[Path] = []
    while True:
        _check_chain(chain, path)
        # Old flags apply only to the file that the user has named.
        source, table = _read_file(path, None if chain else flag_table)
        chain.append(path)
        base_table = _take_base(source, table)
        layers.insert(0, (source, table))
        with overlay.naming(str(path)):
            parent = _parent_file(base_table, path)
        if parent is None:
            bases.insert(0, (source, base_table))
            return layers, overlay.apply(BaseConfig(), bases)
        inherited = {key: value for key, value in base_table.items() if key not in ("module", "config")}
        bases.insert(0, (source, inherited))
        path = parent


def _check_chain(chain: list[Path], path: Path) -> None:
    if path.resolve() in [seen.resolve() for seen in chain]:
        cycle = " -> ".join(map(str, [*chain, path]))
        raise ConfigError(f"[base] goes in a circle ({cycle}); make one of them name a recipe.")
    if len(chain) == MAX_FILES:
        raise ConfigError(f"{chain[0]}: [base] chains more than {MAX_FILES} files; merge some.")


def _read_file(path: Path, flag_table: Table | None) -> tuple[str, Table]:
    """Return the file's name for messages, and its tables, translated if it is TorchTitan 0.1's or 0.2's."""
    table = files.read(path)
    if not keys_0_2.is_legacy(table):
        return str(path), table
    with overlay.naming(str(path)):
        table, notes = keys_0_2.translate(table, flag_table)
    for note in notes:
        logger.warning("%s: %s", path, note)
    return f"{path} (in its native form)", table


def _take_base(source: str, table: Table) -> Table:
    """Remove `[base]` from a table, check it and return it."""
    base_table = table.pop("base", {})
    if not isinstance(base_table, dict):
        raise ConfigError(
            f'{source}: base is not a table; write [base], then module = "..." and config = "...".'
        )
    overlay.apply(BaseConfig(), [(source, base_table)], "base")
    return base_table


def _parent_file(base_table: Table, path: Path) -> Path | None:
    """Return the TOML file that a `[base]` table names, or None if it names a Python recipe."""
    module = base_table.get("module")
    name = base_table.get("config")
    if name is None:
        return None
    if module is None:
        try:
            return files.find(name, path.parent)
        except ConfigError as error:
            raise ConfigError(f"base.config: {error} For a Python recipe, add base.module.") from None
    if module == PACKAGE and name != "quickstart":
        return files.find(name, path.parent) if name.endswith(".toml") else files.shipped().get(name)
    return None


def _make_initial_path_absolute(table: Table) -> None:
    """TorchTitan refuses a relative `initial_load_path`, although every other path may be relative."""
    for key in ("checkpoint", "checkpointer"):
        checkpointer = table.get(key)
        if not isinstance(checkpointer, dict):
            continue
        path = checkpointer.get("initial_load_path")
        if isinstance(path, str) and path.strip() not in ("", "none", "None") and "://" not in path:
            checkpointer["initial_load_path"] = os.path.abspath(path.strip())


# Laying the tables over the recipe.


@dataclass(frozen=True)
class ConfigSource:
    """Holds all that a config is made from, so that a rank can remake it even after the files change."""

    base: BaseConfig
    layers: list[tuple[str, Table]]
    extend: Callable[..., JobConfig]

    def build(self) -> JobConfig:
        """Call the recipe, add the plugin's tables, and apply the layers."""
        patches.install()
        from torchtitan_monarch.adapters.titan.pretrained import job as pretrained
        from torchtitan_monarch.recipes.dataloader import hold_out_for_validation

        tables = [table for _, table in self.layers]
        try:
            with overlay.naming(self.first_file):
                recipe, recipes = _call_recipe(self.base)
                if self.base.hf_model is not None:
                    pretrained.apply(recipe, self.base.hf_model, tables)
                config = self.extend(recipe, recipes=recipes)
        except ConfigError as error:
            raise ConfigErrors([*messages_of(error), *overlay.refusals(self.layers)]) from None
        layers = self.layers if self.base.module else [pretrained.WITH_NO_RECIPE, *self.layers]
        config = overlay.apply(
            config,
            layers,
            check=checks.check_values,
            translator=translator_for(config),
            former_keys=keys_0_2.PRESENT_NAMES,
        )
        with overlay.naming(overlay.sources(self.layers)):
            pretrained.check(config)
        if self.base.flavor or self.base.hf_model or any("loss" in table for table in tables):
            _match_loss_to_model(config)
        hold_out_for_validation(config)
        return config

    @property
    def first_file(self) -> str:
        """The name of the file that is laid directly over the recipe."""
        return self.layers[0][0]

    def names_a_cluster(self) -> bool:
        """Whether the tables alone show that the job will run on other hosts."""
        monarch: Table = {}
        for _, table in self.layers:
            if isinstance(table.get("monarch"), dict):
                monarch |= table["monarch"]
        return str(monarch.get("enable")).lower() == "true" and monarch.get("scheduler", "local") != "local"


@replaced_on_0_3("catalog")
def translator_for(recipe: JobConfig) -> overlay.Translator | None:
    """Return what lets the layers use TorchTitan 0.3's keys."""
    from torchtitan_monarch.adapters.titan.compat.keys_0_3.translation import KeyTranslator

    return KeyTranslator(recipe)


def _match_loss_to_model(config: JobConfig) -> None:
    """Give the loss the size of the model's vocabulary, which it needs under tensor parallelism."""
    vocab_size = queries.vocab_size_of(config)
    loss = config.loss
    while loss is not None and vocab_size is not None:
        if hasattr(loss, "global_vocab_size"):
            loss.global_vocab_size = vocab_size
        loss = getattr(loss, "loss_fn", None)


# Finding and calling the recipe.


def _call_recipe(base: BaseConfig) -> tuple[Trainer.Config, tuple[tuple[str, str], ...]]:
    """Return the recipe's config, and the module and name of the function that was called for it, if any."""
    from torchtitan.trainer import Trainer

    if base.hf_model is not None and base.flavor is not None:
        raise ConfigError("base.hf_model and base.flavor both choose the model; remove one.")
    if base.hf_model is not None and base.module is None:
        base = replace(base, module=PACKAGE, config="quickstart")
    if base.module is None or not (base.config or base.flavor):
        raise ConfigError(
            '[base] names no recipe; add, for example, module = "llama3" and config = "llama3_8b".'
        )
    # `python -m` puts the working directory on the path, and a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = _import_recipes(base.module, base.config)
    called = []
    if base.config is None:
        assert base.flavor is not None
        config = installed.catalog.defaults(module, base.flavor)
    else:
        try:
            config = _find_recipe(module, base.config)()
        except ImportError as error:
            raise ConfigError(f"base.config {base.config} needs a package that is missing: {error}") from None
        called.append((module.__name__, base.config))
    if not isinstance(config, Trainer.Config):
        raise ConfigError(f"base.config {base.config} returns {type(config).__name__}, not a Trainer.Config.")
    if base.flavor is not None:
        installed.catalog.set_flavor(config, module, base.flavor)
    return config, tuple(called)


def _import_recipes(name: str, function: str | None) -> ModuleType:
    """Of the modules that `name` stands for, return the first that has the function, or else the last."""
    catalog = installed.catalog
    if name == PACKAGE:
        return importlib.import_module(OUR_RECIPES)
    if not all(name.split(".")) or "/" in name or name.endswith(".py"):
        raise ConfigError(f'base.module is "{name}"; write it as for `import`, such as "recipes.mine".')
    module = None
    for candidate in catalog.modules_named(name):
        try:
            module = importlib.import_module(candidate)
        except (ImportError, SyntaxError) as error:
            if _is_absent(candidate, error):
                continue
            raise ConfigError(f"base.module {name} fails to import: {error}.") from None
        if function is None or hasattr(module, function) or candidate.endswith(".config_registry"):
            break
    if module is not None:
        return module
    advice = suggest(name, [*catalog.MODELS, PACKAGE])
    raise ConfigError(f"base.module {name} is not in TorchTitan or importable from {os.getcwd()}; {advice}")


def _is_absent(module: str, error: Exception) -> bool:
    """Whether the module or its package is missing, and not something that the module imports."""
    return isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")


def _find_recipe(module: ModuleType, name: str) -> Callable[[], object]:
    recipe = getattr(module, name, None)
    if not callable(recipe):
        names = [
            name
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__ and not name.startswith("_")
        ]
        raise ConfigError(f"base.config {name} is not in {module.__name__}; {suggest(name, names)}")
    try:
        inspect.signature(recipe).bind()
    except TypeError:
        raise ConfigError(f"base.config {name} takes arguments; name a function that takes none.") from None
    return recipe


# Recipes that ask about the GPU.


def _build_for_nodes(source: ConfigSource) -> JobConfig:
    """Build the config. If it depends on the GPU and the ranks run elsewhere, have them build it again.

    A recipe that asks about the GPU may fail on this host, so it is tried with each stand-in in turn.
    """
    patches.install()
    from torchtitan_monarch.adapters.titan.patches import gpu_questions

    failures: dict[StandIn | None, Exception] = {}
    suits_another_gpu = False
    for stand_in in _gpus_to_try(source):
        config = None
        with gpu_questions.listening(stand_in) as questions:
            try:
                config = source.build()
            except Exception as error:
                failures[stand_in] = error
        if questions.were_asked_by_an_import:
            _asked_on_import.add(source.base.module)
        depends_on_gpu = (
            questions.were_asked or source.base.asks_about_gpu or source.base.module in _asked_on_import
        )
        if config is None:
            if not depends_on_gpu:
                raise failures[stand_in]
        elif depends_on_gpu and config.monarch.enable and config.monarch.scheduler != "local":
            logger.warning(
                "The job's settings depend on the GPU, so each rank will build them again on its own. "
                "Those shown here are for %s.",
                "this host" if stand_in is None else f"an {stand_in.name}",
            )
            return deferred.defer(config, source.build, str(source.base.module), source.base.config)
        elif stand_in is None or not depends_on_gpu:
            return config
        else:
            suits_another_gpu = True
    if suits_another_gpu:
        raise ConfigError(
            f"{source.first_file}: the job needs a GPU that this host lacks ({failures[None]}). Run it on "
            "such a host, or set monarch.enable and monarch.scheduler to submit it to a cluster."
        )
    raise _explain_failures(source, [error for gpu, error in failures.items() if gpu is not None])


def _gpus_to_try(source: ConfigSource) -> list[StandIn | None]:
    """Return who answers the recipe's questions, the most like the nodes first. None is this host."""
    import torch

    from torchtitan_monarch.adapters.titan.patches import cpu
    from torchtitan_monarch.adapters.titan.patches.gpu_questions import STAND_INS

    if requested := rocm.requested_platform(os.environ):
        _, platform = requested
    else:
        platform = "cuda" if torch.version.cuda else "rocm"
    stand_ins = sorted(STAND_INS, key=lambda gpu: gpu.platform != platform)
    if platform != "cpu" and cpu.is_selected() and source.names_a_cluster():
        return [*stand_ins, None]
    return [None, *stand_ins]


def _explain_failures(source: ConfigSource, errors: list[Exception]) -> ConfigError:
    """Choose what to report, from the errors that the recipe has raised with each stand-in."""
    # With a GPU that suits the recipe, what remains are the mistakes in the tables.
    mistakes = [error for error in errors if isinstance(error, ConfigError)]
    if mistakes:
        return min(mistakes, key=lambda error: len(str(error)))
    return ConfigError(
        f"{source.first_file}: the recipe fails here, even when told of a GPU ({errors[0]!r}). "
        "It may ask about the GPU, but must not use one until the trainer is built."
    )
