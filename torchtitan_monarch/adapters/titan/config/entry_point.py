"""TorchTitan 0.4's command line has a few flags of its own, and refuses any other before we are imported."""

import argparse

HiddenTuple = tuple


def ours(flags: list[str]) -> list[str]:
    """TorchTitan applies them all after the recipe, but the checks of a job's files need these first."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output-dir")
    parser.add_argument("--resume-step")
    known, _ = parser.parse_known_args(flags)
    settings = {"dump_folder": known.output_dir, "checkpoint.load_step": known.resume_step}
    return [f"--{key}={value}" for key, value in settings.items() if value is not None]


def mark_as_final(config: object) -> None:
    """Applying those flags again changes nothing."""
