"""These are the settings and the command line of `launch`. The script has all that concerns its model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Literal

from torchtitan_monarch.config import files, overlay, values
from torchtitan_monarch.config import flags as flag_syntax
from torchtitan_monarch.config.schema import (
    ChaosConfig,
    FaultToleranceConfig,
    MonarchConfig,
    require_at_least,
)
from torchtitan_monarch.errors import ConfigError

_FLAGS = "command line"
# Keys of TorchTitan 0.1 and 0.2 that these tables have under another name.
_FORMER_KEYS = {
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "fault_tolerance.fragment_sync_delay": "fault_tolerance.sync_delay_steps",
}


@dataclass(kw_only=True, slots=True)
class CheckpointConfig:
    """The `[checkpoint]` table of a launched script has some of TorchTitan's keys, with their meanings."""

    enable: bool = True
    """Save at each interval and at the end. Without it, only a stop or a rescue saves."""

    folder: str = "checkpoint"
    interval: int = 500
    keep_latest_k: int = 10
    """0 keeps all."""

    load_step: int = -1
    """-1 is the newest."""

    exclude_from_loading: list[Literal["optimizer", "dataloader"]] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_at_least("checkpoint", self, interval=1, keep_latest_k=0, load_step=-1)


@dataclass(kw_only=True, slots=True)
class MetricsConfig:
    """The `[metrics]` table says how a launched script's loss is recorded."""

    log_freq: int = 10
    """Steps between two records of the loss."""

    enable_tensorboard: bool = False

    def __post_init__(self) -> None:
        require_at_least("metrics", self, log_freq=1)


@dataclass(kw_only=True, slots=True)
class LaunchConfig:
    """Holds all the tables that `launch` takes for a script."""

    dump_folder: str
    monarch: MonarchConfig = field(default_factory=lambda: MonarchConfig(enable=True))
    fault_tolerance: FaultToleranceConfig = field(default_factory=lambda: FaultToleranceConfig(enable=True))
    chaos: ChaosConfig = field(default_factory=ChaosConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)

    def __post_init__(self) -> None:
        if not (self.monarch.enable and self.fault_tolerance.enable):
            raise ConfigError("`launch` needs monarch and fault_tolerance; to train alone, use `python`.")
        for key, folder in (("dump_folder", self.dump_folder), ("checkpoint.folder", self.checkpoint.folder)):
            if not folder.strip() or "://" in folder:
                raise ConfigError(f'{key} is "{folder}"; name a folder that is local or mounted.')
        self.chaos.check_targets(self.fault_tolerance.num_replicas, self.monarch)


def script_index(words: Sequence[str]) -> int:
    """Return where the script is among the words after `launch`, or their number if there is no script."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        flag = words[index]
        index += 1
        if flag == "--":
            break
        if index < len(words) and _is_value_of(flag, words[index]):
            index += 1
    return index


def resolve(flags: Sequence[str], script: str) -> LaunchConfig:
    """Return the config: the defaults, then the file that `--config` names, then the other flags."""
    with overlay.naming(_FLAGS):
        table = flag_syntax.parse(list(flags))
    layers = [(_FLAGS, table)]
    if (name := table.pop("config", None)) is not None:
        if not isinstance(name, str):
            raise ConfigError("--config needs a TOML file.")
        path = files.find(name)
        layers.insert(0, (str(path), files.read(path)))
    defaults = LaunchConfig(dump_folder=str(Path("outputs", Path(script).stem)))
    return overlay.apply(defaults, layers, former_keys=_FORMER_KEYS)


def _is_value_of(flag: str, word: str) -> bool:
    """Whether the word after a flag is that flag's value, and not the script or another flag."""
    if "=" in flag or word.startswith("--"):
        return False
    return not _is_switch(flag) or word.lower() in ("true", "false")


def _is_switch(flag: str) -> bool:
    """Whether a flag needs no value."""
    *tables, key = flag.lstrip("-").replace("-", "_").split(".")
    owner: type = LaunchConfig
    for name in tables:
        table = overlay.field_hints(owner).get(name)
        if not (isinstance(table, type) and is_dataclass(table)):
            return False
        owner = table
    hint = overlay.field_hints(owner).get(key.removeprefix("no_"))
    return flag in ("--dry-run", "-h", "--help") or bool in values.alternatives(hint)
