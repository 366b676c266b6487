"""A trace as lines that a person can read. What a node keeps repeating is left out."""

import re
from collections import Counter

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx
from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.store.events import to_raw


def describe(trace):
    lines, seen, last_fault_at = [], Counter(), 0.0
    for time, who, what in trace:
        words = [word for word in map(_word, what) if word]
        is_idle = len(words) < (2 if who.startswith("p") else 1)
        if who == "FAULT" and time > last_fault_at + 1:
            seen, last_fault_at = Counter(), time
        seen[gist := re.sub(r"\d+", "", " ".join(words)) + who] += 1
        if not is_idle and (who == "FAULT" or seen[gist] <= 2):
            lines.append(f"{time:8.3f} {who:8} {' '.join(words)}")
    return lines


def _member(member):
    return ".".join(map(str, member)) if member else "-"


def _word(thing):
    match thing:
        case str():
            return thing
        case (
            ev.ReplicaTick()
            | roster_ev.RosterTick()
            | roster_ev.StatusReceived()
            | fx.ReportStatus()
            | roster_fx.SendOrders()
            | ev.OrdersReceived()
        ):
            return ""
        case ev.QuorumAnswered(_, ballots) if ballots:
            votes = (f"{_member(b.member)}@{_member(b.parent)}{'*' * b.has_seat}" for b in ballots)
            return f"Answered({' '.join(votes)})"
        case roster_fx.Reply(answer):
            return f"Reply({answer.detail[:60]})"
        case roster_ev.RequestReceived(request):
            return type(request).__name__
        case fx.LogEvent(event) | roster_fx.RecordEvent(event):
            name, *values = to_raw(event).values()
            return f"{name}({', '.join(repr(value)[:90] for value in values)})"
    fields = (getattr(thing, name, None) for name in ("name", "problem", "lighthouse", "url", "is_answered"))
    shown = [str(field) for field in fields if field not in (None, "")]
    if failure := getattr(thing, "failure", None):
        shown.append(failure.cause)
    if commit := getattr(thing, "commit", None):
        shown.append(_member(commit.commit_index))
    if isinstance(thing, fx.BecomeMember):
        shown.append(_member(thing.member))
    return type(thing).__name__ + (f"({', '.join(shown)})" if shown else "")
