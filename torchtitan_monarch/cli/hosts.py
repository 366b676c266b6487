"""These commands belong to a machine and not to a run: `doctor` and `lighthouse`."""

import argparse

from torchtitan_monarch.cli.training import importing_torch, notes_only
from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import ConfigError


def doctor(arguments: argparse.Namespace) -> int:
    """Check this host, or with `--cluster` every host of a job."""
    if arguments.cluster is not None:
        return _examine_cluster(arguments)

    from torchtitan_monarch.rocm.doctor import main

    return main(arguments.json, arguments.sysfs_root)


def _examine_cluster(arguments: argparse.Namespace) -> int:
    words = [word for word in arguments.cluster if word != "--json"]
    if not words or words[0].startswith("--") or arguments.sysfs_root:
        raise ConfigError("give a config and no --sysfs-root, as in: doctor --cluster job.toml")

    from torchtitan_monarch import config_registry, plugin

    with importing_torch(), notes_only():
        config = config_registry.load(words[0], words[1:])
    return plugin.examine_cluster(config, as_json=arguments.json or "--json" in arguments.cluster)


def lighthouse(arguments: argparse.Namespace) -> int:
    """Host the roster and the Lighthouse for replicas under torchrun."""
    from torchtitan_monarch.launcher.torchrun import command

    alerts = AlertsConfig(
        webhook_file=arguments.alert_webhook_file,
        command=arguments.alert_command,
        stall_seconds=arguments.alert_stall_seconds,
        short_seconds=arguments.alert_short_seconds,
    )
    return command.serve(arguments.bind, alerts)
