"""Which updates are too large to be the result of healthy training."""

import math
import statistics
from collections.abc import Sequence

from torchtitan_monarch.ft.protocol.ledger import ReferenceNorm
from torchtitan_monarch.ft.protocol.messages import Update

# History alone is a weaker witness than history and peers together, because healthy runs have spikes.
_MARGIN_WITHOUT_PEERS = 10


def scaled(yardstick: ReferenceNorm, lr_sum: float) -> float:
    """The norm that this yardstick suggests for an update with that much effort behind it.

    More steps or a higher rate can move the weights proportionally further. Fewer need not move
    them proportionally less, because the steps of a long round partly cancel.
    """
    if not yardstick.lr_sum:
        return 0.0
    return yardstick.norm * max(1.0, lr_sum / yardstick.lr_sum)


def is_finite(update: Update) -> bool:
    return all(map(math.isfinite, update.norms))


def find_outliers(updates: Sequence[Update], factor: float) -> list[bool]:
    """For each update, whether to leave it out. Losing a peer never makes the test stricter."""
    finite = [update for update in updates if is_finite(update)]

    def is_too_large(update: Update, fragment: int) -> bool:
        norm, lr_sum, usual = update.norms[fragment], update.lr_sums[fragment], update.usual_norms[fragment]
        if usual and norm <= factor * usual:
            return False
        if usual and norm > _MARGIN_WITHOUT_PEERS * factor * usual:
            return True
        others = (ReferenceNorm(u.norms[fragment], u.lr_sums[fragment]) for u in finite if u is not update)
        peers = [size for other in others if (size := scaled(other, lr_sum))]
        return bool(peers) and norm > factor * statistics.median_high(peers)

    return [
        not is_finite(update)
        or (factor > 0 and any(is_too_large(update, fragment) for fragment in range(len(update.norms))))
        for update in updates
    ]


def next_reference_norms(
    before: dict[int, ReferenceNorm], fragments: Sequence[int], accepted: Sequence[Update]
) -> dict[int, ReferenceNorm]:
    """A yardstick falls by half at most, so that one quiet round does not make it strict."""
    after = dict(before)
    for number, fragment in enumerate(fragments):
        largest = max(ReferenceNorm(update.norms[number], update.lr_sums[number]) for update in accepted)
        last = before.get(fragment)
        is_quiet = last is not None and largest.norm < last.norm / 2
        after[fragment] = ReferenceNorm(last.norm / 2, last.lr_sum / 2) if last and is_quiet else largest
    return after
