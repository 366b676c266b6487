"""A job's checkpoint settings, in the same words for every framework."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """Says where a run's checkpoints are, when to write them, and what a resume loads.

    Each adapter fills this in from its framework's own config.
    """

    run_dir: str
    folder: str
    """The checkpoint folder. A relative path starts at `run_dir`."""

    is_enabled: bool
    is_load_only: bool
    interval: int
    saves_first_commit: bool
    num_kept: int
    """How many checkpoints each folder keeps. 0 keeps all."""

    load_step: int | None
    excluded: tuple[str, ...]
    """What a resume does not load: `optimizer`, `dataloader`."""

    fallback_folder: str | None = None
    initial_path: str | None = None
    """What a run with no checkpoint of its own starts from."""

    is_initial_model_only: bool = True
    export_form: str | None = None
    """Names the form of the final weights, if the recipe asks for a form other than the checkpoint's."""

    settings: dict[str, str] = field(default_factory=dict)
    """The whole config by dotted keys. A checkpoint stores it, and a resume says what differs."""

    fixed_keys: tuple[str, ...] = ()
    """The keys of `settings` that a resume cannot change."""

    @property
    def saves(self) -> bool:
        """Whether the job writes checkpoints without being asked to."""
        return self.is_enabled and not self.is_load_only
