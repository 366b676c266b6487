"""Replicas share a validation, and the total is the same whoever dies, hangs or comes late."""

import random
from types import SimpleNamespace

import pytest

from torchtitan_monarch.ft.replica.held_out import score_with_peers
from torchtitan_monarch.ft.roster.link.wire import Score, ShareRequest, ValidationId
from torchtitan_monarch.ft.roster.scoreboard import Scoreboard


def score_of(share):
    return Score(0.1 * (share + 1), share + 2)


def whole(num_shares):
    scores = [score_of(share) for share in range(num_shares)]
    return pytest.approx((sum(each.loss_sum for each in scores), sum(each.num_tokens for each in scores)))


def ask(board, name, validation, shares=(), now=0.0):
    scores = {share: score_of(share) for share in shares}
    return board.answer(name, ShareRequest(number=0, validation=validation, scores=scores), now)


def test_replicas_that_keep_pace_score_one_share_each():
    board, validation = Scoreboard(), ValidationId("commit", 10, 1, 3)
    assert [ask(board, name, validation).share for name in "abc"] == [0, 1, 2]
    waiting = ask(board, "a", validation, [0], now=60)
    assert (waiting.share, waiting.total, waiting.is_called_off) == (None, None, False)
    assert ask(board, "b", validation, [1], now=70).share is None
    assert ask(board, "c", validation, [2], now=80).total == whole(3)
    assert ask(board, "late", validation, now=90).total == whole(3)


def test_a_dead_replicas_share_is_dealt_again_at_once():
    board, validation = Scoreboard(), ValidationId("commit", 10, 1, 2)
    assert [ask(board, name, validation).share for name in "ab"] == [0, 1]
    board.release("b")
    assert ask(board, "a", validation, [0]).share == 1


def test_scores_of_different_commits_are_never_added():
    board = Scoreboard()
    old, new = (ValidationId(commit, 10, 1, 3) for commit in ("old", "new"))
    assert [ask(board, *each).share for each in (("a", old), ("b", new), ("c", new))] == [0, 0, 1]
    assert ask(board, "a", old, [0]).is_called_off
    assert ask(board, "b", new, [0]).share == 2


@pytest.mark.parametrize("seed", range(50))
def test_every_survivor_gets_the_whole_sum(seed):
    """Replicas fall silent at random, and the roster may be replaced at any time."""
    draw = random.Random(seed)
    board, validation = Scoreboard(), ValidationId("commit", 10, 1, draw.randint(2, 8))
    scored = {f"replica{number}": set() for number in range(draw.randint(1, 10))}
    for now in range(500):
        name = draw.choice(sorted(scored))
        if draw.random() < 0.03:
            board = Scoreboard()
        answer = ask(board, name, validation, scored[name], now)
        if answer.total is not None:
            assert answer.total == whole(validation.num_shares)
            del scored[name]
        elif len(scored) > 1 and draw.random() < 0.2:
            del scored[name]
        elif answer.share is not None:
            scored[name].add(answer.share)
        if not scored:
            break
    assert not scored


@pytest.mark.parametrize(("num_shares", "is_reported"), [(4, True), (5, False)])
def test_with_the_roster_away_a_small_job_scores_all_and_a_large_one_nothing(num_shares, is_reported):
    warnings = []
    fake_link = SimpleNamespace(ask_for_share=lambda *_: None, emit=warnings.append)
    fake_ranks = SimpleNamespace(from_first=lambda compute: compute())
    total = score_with_peers(fake_link, fake_ranks, ValidationId("commit", 10, 1, num_shares), score_of)
    assert total == (whole(num_shares) if is_reported else None)
    assert len(warnings) == (0 if is_reported else 1)
