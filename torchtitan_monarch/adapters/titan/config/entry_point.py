"""A job can also be started by `python -m torchtitan.train`, whose command line is TorchTitan's to parse.

Importing this module does not import torch.
"""

import argparse
import itertools
import sys

from torchtitan_monarch.adapters.titan.compat import replaced_on_0_3


def flags_given_with(config_name: str) -> list[str] | None:
    """Return this process's other flags, if it has `--config config_name` and no `--help`."""
    flags: list[str] = []
    chosen = {}
    words = iter(sys.argv[1:])
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--module", "--config"):
            chosen[option] = value if equals else next(words, "")
        else:
            flags.append(word)
    if chosen.get("--config") != config_name or "-h" in flags or "--help" in flags:
        return None
    return flags


def recipes_called() -> tuple[tuple[str, str], ...]:
    """Return the module and name of the user's function that `--module M --config F` has called, if any."""
    words = [word for argument in sys.argv[1:] for word in argument.split("=", 1)]
    flags = dict(itertools.pairwise(words))
    module = flags.get("--module", "")
    function = flags.get("--config", "")
    for name in (f"{module}.config_registry", module):
        if name in sys.modules and function in vars(sys.modules[name]):
            return ((name, function),)
    return ()


@replaced_on_0_3("entry_point")
def flags_to_apply(flags: list[str]) -> list[str]:
    """Return, in our spelling, those of TorchTitan's flags that must be applied with the TOML file.

    TorchTitan applies all its flags after the recipe, but the checks of a job's files need these two first.
    It refuses any flag that is not its own before this package is imported.
    """
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output-dir")
    parser.add_argument("--resume-step")
    known, _ = parser.parse_known_args(flags)
    settings = {"dump_folder": known.output_dir, "checkpoint.load_step": known.resume_step}
    return [f"--{key}={value}" for key, value in settings.items() if value is not None]


@replaced_on_0_3("entry_point")
def declare_final(config: object) -> None:
    """Say that the config has its flags already. TorchTitan applies them again, which changes nothing."""


@replaced_on_0_3("entry_point")
def type_of_recipes_field() -> object:
    """Return the annotation of a job config's `recipes`, which must not become a flag."""
    return tuple
