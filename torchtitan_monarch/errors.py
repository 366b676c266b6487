"""Defines the exit statuses, and the errors that end a job with a message instead of a traceback."""

EXIT_COMPLETED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class ConfigError(ValueError):
    """The input is bad, so a restart cannot help. The message names the cause and the fix."""


class FatalError(RuntimeError):
    """The input was good, but the job cannot go on and a restart cannot help."""


class BadDataError(ConfigError, FatalError):
    """Training has reached bad input that every replica will reach, so the job saves and stops."""
