"""Finds the updates that are too large to be the result of healthy training.

An update is judged against the job's own history, and against the other replicas' updates in the same sync.
"""

import math
import statistics
from collections.abc import Sequence

from torchtitan_monarch.ft.protocol.ledger import ReferenceNorm
from torchtitan_monarch.ft.protocol.messages import Update

# History alone is a weaker witness than history and peers together, because healthy runs have spikes.
_MARGIN_WITHOUT_PEERS = 10


def scaled(reference: ReferenceNorm, lr_sum: float) -> float:
    """Return the norm that `reference` suggests for an update with this sum of learning rates, or 0.

    More steps or a higher rate can move the weights proportionally further. Fewer need not move
    them proportionally less, because the steps of a long round partly cancel.
    """
    if not reference.lr_sum:
        return 0.0
    return reference.norm * max(1.0, lr_sum / reference.lr_sum)


def is_finite(update: Update) -> bool:
    return all(math.isfinite(norm) for norm in update.norms)


def may_hold_outlier(norm: float, usual_norm: float, factor: float) -> bool:
    """Return whether a sum of updates is so large that each of them should be judged by itself."""
    return factor > 0 and usual_norm > 0 and norm > factor * usual_norm


def find_outliers(updates: Sequence[Update], factor: float) -> list[bool]:
    """Return, for each update, whether to leave it out. Losing a peer never makes the test stricter.

    With a `factor` of 0, only updates that are not finite are left out.
    """
    finite = [update for update in updates if is_finite(update)]

    def is_outlier(update: Update) -> bool:
        if not is_finite(update):
            return True
        fragments = range(len(update.norms))
        return factor > 0 and any(_is_too_large(update, fragment, finite, factor) for fragment in fragments)

    return [is_outlier(update) for update in updates]


def _is_too_large(update: Update, fragment: int, finite: Sequence[Update], factor: float) -> bool:
    norm = update.norms[fragment]
    usual = update.usual_norms[fragment]
    if usual and norm <= factor * usual:
        return False
    if usual and norm > _MARGIN_WITHOUT_PEERS * factor * usual:
        return True
    lr_sum = update.lr_sums[fragment]
    suggested = [scaled(_reference_of(peer, fragment), lr_sum) for peer in finite if peer is not update]
    known = [each for each in suggested if each]
    return bool(known) and norm > factor * statistics.median_high(known)


def next_reference_norms(
    before: dict[int, ReferenceNorm], fragments: Sequence[int], accepted: Sequence[Update]
) -> dict[int, ReferenceNorm]:
    """Return the references after a sync of these fragments.

    A reference falls by half at most, so that one quiet round does not make the test strict.
    """
    after = dict(before)
    for number, fragment in enumerate(fragments):
        largest = max(_reference_of(update, number) for update in accepted)
        last = before.get(fragment)
        if last is not None and largest.norm < last.norm / 2:
            after[fragment] = ReferenceNorm(last.norm / 2, last.lr_sum / 2)
        else:
            after[fragment] = largest
    return after


def _reference_of(update: Update, number: int) -> ReferenceNorm:
    return ReferenceNorm(update.norms[number], update.lr_sums[number])
