"""A replica scores the shares of the held-out data that it is dealt, and learns the job's total.

`ft/roster/scoreboard.py` deals the shares.
"""

import time
from collections.abc import Callable

from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.roster.link.wire import Score, ValidationId
from torchtitan_monarch.ft.roster.scoreboard import total_of
from torchtitan_monarch.store import events

_ANSWER_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.5
# With the roster away, each replica has to score every share. In a large job that would take too long.
_MAX_SHARES_UNDEALT = 4


def score_with_peers(
    link: RankLink, ranks: Ranks, validation: ValidationId, score: Callable[[int], Score]
) -> Score | None:
    """Return the sum over all shares, or None if this replica is to report none. Every rank calls this.

    `score` takes the number of a share, and must return the same on every rank.
    """
    if validation.num_shares == 1:
        return score(0)
    asker = _Asker(link, validation)
    while True:
        answer = ranks.from_first(asker.next_share_or_total)
        if not isinstance(answer, int):
            return answer
        asker.scores[answer] = score(answer)


class _Asker:
    """Rank 0 asks the roster's host what its replica is to do next."""

    def __init__(self, link: RankLink, validation: ValidationId) -> None:
        self._link = link
        self._validation = validation
        self._num_undealt = 0
        self.scores: dict[int, Score] = {}

    def next_share_or_total(self) -> int | Score | None:
        pause = _FIRST_PAUSE_SECONDS
        while answer := self._link.ask_for_share(self._validation, self.scores, _ANSWER_SECONDS):
            if answer.share is not None:
                return answer.share
            if answer.total is not None or answer.is_called_off:
                return answer.total
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        return self._go_on_alone()

    def _go_on_alone(self) -> int | Score | None:
        missing = [share for share in range(self._validation.num_shares) if share not in self.scores]
        if not missing:
            return total_of(self.scores)
        if self._num_undealt + len(missing) > _MAX_SHARES_UNDEALT:
            detail = f"The validation at step {self._validation.step} is left out, as the roster is away."
            self._link.emit(events.WarningEvent(detail=detail))
            return None
        self._num_undealt += 1
        return missing[0]
