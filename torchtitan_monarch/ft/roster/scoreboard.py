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
class _Tally:
    """What is known of one validation."""

    scores: dict[int, Score] = field(default_factory=dict)
    claims: dict[int, _Claim] = field(default_factory=dict)
    """The latest claim on each share that is being scored."""

    names: set[str] = field(default_factory=set)
    longest_seconds: float = 0.0


class Scoreboard:
    """The board answers each request for a share. It has no thread, and is given the time."""

    def __init__(self) -> None:
        self._tallies: dict[ValidationId, _Tally] = {}

    def answer(self, name: str, request: ShareRequest, now: float) -> ShareAnswer:
        """Take in a replica's scores, and tell it the total, or which share to score, or to ask again."""
        tally = self._tally_of(request.validation)
        tally.names.add(name)
        for share, score in request.scores.items():
            tally.scores.setdefault(share, score)
            if claim := tally.claims.pop(share, None):
                tally.longest_seconds = max(tally.longest_seconds, now - claim.since)

        missing = [share for share in range(request.validation.num_shares) if share not in tally.scores]
        if not missing:
            return ShareAnswer(number=request.number, total=total_of(tally.scores))
        if self._is_outnumbered(request.validation):
            return ShareAnswer(number=request.number, is_called_off=True)
        chosen = _choose(tally, missing, name, now)
        if chosen is not None:
            tally.claims[chosen] = _Claim(now, name)
        return ShareAnswer(number=request.number, share=chosen)

    def release(self, name: str) -> None:
        """Free the shares of a replica that has ended."""
        for tally in self._tallies.values():
            tally.claims = {share: claim for share, claim in tally.claims.items() if claim.name != name}

    def _tally_of(self, validation: ValidationId) -> _Tally:
        if validation not in self._tallies:
            if len(self._tallies) == _NUM_VALIDATIONS_KEPT:
                del self._tallies[next(iter(self._tallies))]
            self._tallies[validation] = _Tally()
        return self._tallies[validation]

    def _is_outnumbered(self, validation: ValidationId) -> bool:
        """Return whether more replicas score another commit at this step, as they may while a commit is late.

        The few would otherwise score every share by themselves, while the many wait for them.
        """
        num_names = len(self._tallies[validation].names)
        return any(
            other.step == validation.step and other.commit != validation.commit
            for other, tally in self._tallies.items()
            if len(tally.names) > num_names
        )


def _choose(tally: _Tally, missing: list[int], name: str, now: float) -> int | None:
    """Return a share that nobody else has claimed, or else the most overdue, or None if none is due."""
    for share in missing:
        if share not in tally.claims or tally.claims[share].name == name:
            return share
    oldest = min(missing, key=lambda share: tally.claims[share].since)
    is_overdue = now - tally.claims[oldest].since > _OVERDUE_RATIO * tally.longest_seconds + _OVERDUE_SECONDS
    return oldest if is_overdue else None
