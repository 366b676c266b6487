"""What the configs of our two loaders share."""

from dataclasses import dataclass

from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.errors import ConfigError


@dataclass(kw_only=True, slots=True)
class LoaderConfig(BaseDataLoader.Config):
    """The base of our loaders' configs. It honours or refuses the settings of TorchTitan's own base."""

    if is_0_4():  # This condition goes with the support for TorchTitan 0.3, which has no such setting.
        repeat: bool | None = None
        """TorchTitan's validator sets `infinite` by this name."""

    def __post_init__(self) -> None:
        if getattr(self, "repeat", None) is not None:
            self.infinite = self.repeat  # type: ignore[misc]
            self.repeat = None  # type: ignore[misc]
        if getattr(self, "max_num_documents", None) is not None:
            raise ConfigError(
                "dataloader.max_num_documents is set, and this dataloader has no such bound; remove it."
            )
