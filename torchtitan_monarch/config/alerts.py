"""This is the `[monarch.alerts]` table, which the torchrun launcher and `status --check` use too."""

from dataclasses import dataclass, field

from torchtitan_monarch.errors import ConfigError


@dataclass(kw_only=True, slots=True)
class AlertsConfig:
    """`[monarch.alerts]` says whom to tell of trouble, and when a wait counts as trouble."""

    webhook_file: str | None = None
    """A file that holds a URL, to which each alert is posted as JSON. The URL is a secret, and configs
    get logged and stored, so it has no key of its own."""

    command: list[str] = field(default_factory=list)
    """A program and its arguments, run for each alert with the same JSON on its standard input."""

    stall_seconds: float = 600.0
    """Time with no commit after which the job counts as stalled. Keep it above the time of a round."""

    short_seconds: float = 1800.0
    """Time with fewer replicas than its size after which the job counts as short."""

    def __post_init__(self) -> None:
        if "://" in (self.webhook_file or ""):
            raise ConfigError(
                "monarch.alerts.webhook_file is a URL; write that in a file that only you can read, and "
                "name the file."
            )
        for key in ("stall_seconds", "short_seconds"):
            value = getattr(self, key)
            if not value > 0:
                raise ConfigError(f"monarch.alerts.{key} is {value}; set it above 0, or to inf for never.")
