"""These records say what a job needs of a host, and what the host's checks have found.

This module needs only the standard library, because `rocm.child` imports it without site-packages.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """A problem is what one check has found wrong. A fatal problem makes the host unfit."""

    check: str
    fatal: bool
    message: str
    """The cause, and then the fix."""


@dataclass(frozen=True)
class Needs:
    """Holds the settings of a job against which a host is checked."""

    num_ranks: int
    """The job's ranks on this host. Each takes a GPU of its own."""

    wants_gpus: bool | None
    """Whether the job asked its scheduler for GPUs. None if it has no way to."""

    process_group: str
    transport: str


@dataclass(frozen=True)
class Fitness:
    """Holds the result of all the checks of one host."""

    platform: str
    facts: dict[str, str]
    """What the host has, by the name of the check that judges it."""

    problems: list[Problem]
    held_bytes: int | None = None
    """Set if the GPUs' only fault is memory that another process holds, and may be about to free."""

    @property
    def why_unfit(self) -> str:
        """The messages of the fatal problems, which is empty if the host is fit."""
        return " ".join(problem.message for problem in self.problems if problem.fatal)
