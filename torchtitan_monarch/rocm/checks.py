"""The checks that run before a launch."""

from torchtitan_monarch.rocm import collectives, detect


def preflight(process_group: str, transport: str) -> list[str]:
    """Raise ConfigError for what would stop the job on this host, and return warnings."""
    collectives.choose_backend(detect.detect_platform(), process_group)
    return []
