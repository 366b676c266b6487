"""What a job's hosts must be able to read, for `doctor --cluster`."""

import os
from typing import Any

from torchtitan_monarch.adapters.titan import layout, patches
from torchtitan_monarch.adapters.titan.config import checks
from torchtitan_monarch.config.fitness import Problem
from torchtitan_monarch.errors import ConfigError


def paths_to_read(config: Any) -> dict[str, str]:
    """Absolute paths, by the setting that names each."""
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    paths = {}
    if isinstance(config.tokenizer, HuggingFaceTokenizer.Config):
        paths["hf_assets_path"] = config.hf_assets_path
    if (checkpoint := layout.checkpoint_of(config)).enable:
        paths["checkpoint.initial_load_path"] = checkpoint.initial_load_path
    for key, loader in layout.loaders_of(config).items():
        if not _reads_the_hub(loader):
            paths[f"{key}.dataset_path"] = getattr(loader, "dataset_path", None)
        for number, source in enumerate(getattr(loader, "sources", ())):
            paths[f"{key}.sources.{number}.path"] = getattr(source, "path", None)
    return {
        key: os.path.abspath(os.path.expanduser(path))
        for key, path in paths.items()
        if path and "://" not in path
    }


def problems_here(config: Any) -> list[Problem]:
    """What is wrong with the tokenizer and the data themselves, as this host sees them."""
    from torchtitan_monarch.recipes.startup import with_job_defaults

    streams = "is streamed from the Hugging Face Hub by every rank, which can pass its rate limit"
    problems = [
        Problem("data", False, f'{key} {streams}; download it, and set {key}.type = "indexed".')
        for key, loader in layout.loaders_of(config).items()
        if _reads_the_hub(loader)
    ]
    check_data = getattr(with_job_defaults(config).dataloader, "check", lambda: None)
    for check in (check_data, lambda: checks.check_local_files(config)):
        try:
            check()
        except ConfigError as error:
            problems.append(Problem("data", True, str(error)))
    return problems


def _reads_the_hub(loader: Any) -> bool:
    return patches.of_this_release("recipes").reads_the_hub(loader)
