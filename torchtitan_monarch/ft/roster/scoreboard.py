"""The roster's host deals out the shares of a validation, and adds up their scores.

No replica waits for a particular peer. A share goes to whoever asks, and to another replica if its score is
overdue. So a replica that dies, hangs or is still healing costs time, and never changes the sum.

Each request repeats all that its sender has scored, so a lost message or a new roster does no harm.
`ft/replica/held_out.py` is the other end.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torchtitan_monarch.ft.roster.link.wire import Score, ShareAnswer, ShareRequest, ValidationId

# A score is overdue after that many times the longest share so far, and those seconds more.
_OVERDUE_RATIO = 2.0
_OVERDUE_SECONDS = 2.0
_NUM_VALIDATIONS_KEPT = 16


def total_of(scores: Mapping[int, Score]) -> Score:
    """Add up the shares' scores, with a result that does not depend on their order."""
    losses = [score.loss_sum for score in scores.values()]
    loss_sum = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
    return Score(loss_sum, sum(score.num_tokens for score in scores.values()))


class _Claim(NamedTuple):
    since: float
    name: str


@dataclass
class _Sheet:
    """What is known of one validation."""

    scores: dict[int, Score] = field(default_factory=dict)
    claims: dict[int, _Claim] = field(default_factory=dict)
    """The latest claim on each share that is being scored."""

    names: set[str] = field(default_factory=set)
    longest_seconds: float = 0.0


class Scoreboard:
    """The board answers each request for a share. It has no thread, and is given the time."""

    def __init__(self) -> None:
        self._sheets: dict[ValidationId, _Sheet] = {}

    def answer(self, name: str, request: ShareRequest, now: float) -> ShareAnswer:
        """Take in a replica's scores, and tell it the total, or which share to score, or to ask again."""
        sheet = self._sheet_of(request.validation)
        sheet.names.add(name)
        for share, score in request.scores.items():
            sheet.scores.setdefault(share, score)
            if claim := sheet.claims.pop(share, None):
                sheet.longest_seconds = max(sheet.longest_seconds, now - claim.since)

        missing = [share for share in range(request.validation.num_shares) if share not in sheet.scores]
        if not missing:
            return ShareAnswer(number=request.number, total=total_of(sheet.scores))
        if self._is_outnumbered(request.validation):
            return ShareAnswer(number=request.number, is_called_off=True)
        chosen = _choose(sheet, missing, name, now)
        if chosen is not None:
            sheet.claims[chosen] = _Claim(now, name)
        return ShareAnswer(number=request.number, share=chosen)

    def release(self, name: str) -> None:
        """Free the shares of a replica that has ended."""
        for sheet in self._sheets.values():
            sheet.claims = {share: claim for share, claim in sheet.claims.items() if claim.name != name}

    def _sheet_of(self, validation: ValidationId) -> _Sheet:
        if validation not in self._sheets:
            if len(self._sheets) == _NUM_VALIDATIONS_KEPT:
                del self._sheets[next(iter(self._sheets))]
            self._sheets[validation] = _Sheet()
        return self._sheets[validation]

    def _is_outnumbered(self, validation: ValidationId) -> bool:
        """Return whether more replicas score another commit at this step, as they may while a commit is late.

        The few would otherwise score every share by themselves, while the many wait for them.
        """
        num_names = len(self._sheets[validation].names)
        return any(
            other.step == validation.step and other.commit != validation.commit
            for other, sheet in self._sheets.items()
            if len(sheet.names) > num_names
        )


def _choose(sheet: _Sheet, missing: list[int], name: str, now: float) -> int | None:
    """Return a share that nobody else has claimed, or else the most overdue, or None if none is due."""
    for share in missing:
        if share not in sheet.claims or sheet.claims[share].name == name:
            return share
    oldest = min(missing, key=lambda share: sheet.claims[share].since)
    is_overdue = now - sheet.claims[oldest].since > _OVERDUE_RATIO * sheet.longest_seconds + _OVERDUE_SECONDS
    return oldest if is_overdue else None
