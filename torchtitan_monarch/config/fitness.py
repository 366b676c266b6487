"""What a job needs of a host, and what the host's checks have found."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Problem:
    check: str
    fatal: bool
    message: str
    """The cause, and then the fix."""


@dataclass(frozen=True)
class Needs:
    num_ranks: int
    """On this host. Each takes a GPU of its own."""

    wants_gpus: bool | None
    """Whether the job asked its scheduler for GPUs. None if it has no way to."""

    process_group: str
    transport: str


@dataclass(frozen=True)
class Fitness:
    platform: str
    facts: dict[str, str]
    """What the host has, by the name of the check that judges it."""

    problems: list[Problem]
    held_bytes: int | None = None
    """Set if the GPUs' only fault is memory that another process holds, and may be about to free."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Fitness":
        problems = [Problem(**each) for each in fields["problems"]]
        return cls(fields["platform"], fields["facts"], problems, fields["held_bytes"])

    @property
    def why_unfit(self) -> str:
        """Empty if the host is fit."""
        return " ".join(problem.message for problem in self.problems if problem.fatal)
