"""The run folder's record of its epochs, which keeps an abandoned history from publishing checkpoints."""

import contextlib
import re
from pathlib import Path


class Epochs:
    """An empty file for each claim, named after the epoch and the roster that opened it."""

    def __init__(self, parent: Path) -> None:
        self._folder = parent / "epochs"

    def claim(self, epoch: int, roster: str) -> int | None:
        """If someone else has claimed this epoch or a later one, returns the last that is claimed.

        Each claimant writes before it looks, so of two that race at least one sees the other.
        """
        with contextlib.suppress(OSError):  # A folder that takes no claim takes no checkpoint either.
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{epoch}-{roster}").touch()
        claims = self._claims()
        if rivals := [claim[0] for claim in claims if claim[0] >= epoch and claim != (epoch, roster)]:
            return max(rivals)
        for number, name in claims:
            if number < epoch:
                with contextlib.suppress(OSError):
                    (self._folder / f"{number}-{name}").unlink()
        return None

    @property
    def last(self) -> int:
        return max((number for number, _ in self._claims()), default=0)

    def is_over(self, epoch: int) -> bool:
        return self.last > epoch

    def _claims(self) -> list[tuple[int, str]]:
        matches = (re.fullmatch(r"(\d+)-(\w+)", path.name) for path in self._folder.glob("*"))
        return [(int(match[1]), match[2]) for match in matches if match]
