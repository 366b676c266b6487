"""Shows when a joiner has voted. No quorum waits for it before that, and no event says when that is."""

from pathlib import Path

from torchtitan_monarch.ft.replica.driver import LighthouseSession


def mark_first_vote(run_dir):
    """Call this in a rank. It leaves a file in the run folder."""
    ask = LighthouseSession.ask

    def mark_and_ask(session, ballot):
        LighthouseSession.ask = ask
        _mark(run_dir, ballot.job, ballot.member.slot, ballot.member.attempt).touch()
        return ask(session, ballot)

    LighthouseSession.ask = mark_and_ask


def is_in_next_quorum(run_dir, events, slot):
    """Whether the slot's present attempt has voted, or has a seat because it opened the epoch."""
    job, attempt, has_seat = None, None, False
    for event in events:
        name = event["event"]
        if name == "job_started":
            job, attempt, has_seat = event["job"], None, False
        elif event.get("replica") != slot:
            continue
        elif name == "replica_started":
            attempt, has_seat = event["attempt"], False
        elif name in ("replica_failed", "replica_left"):
            attempt = None
        elif name == "restored":
            has_seat = True
    return attempt is not None and (has_seat or _mark(run_dir, job, slot, attempt).exists())


def _mark(run_dir, job, slot, attempt):
    return Path(run_dir, f"voted-{job}-{slot}-{attempt}")
