"""One line for each thing in a run that a person should know."""

from torchtitan_monarch.observe.error_text import brief, gist
from torchtitan_monarch.observe.events import RawEvent, items, text
from torchtitan_monarch.observe.facts import BLAMELESS_CAUSES, Fact, FailureRecord, Recovery, RewindRecord
from torchtitan_monarch.observe.wording import duration, one_line

# Each is followed by the event's detail, if it has one.
_TEMPLATES = {
    "warning": "warning",
    "events_dropped": "warning",
    "waiting": "waiting",
    "queued": "waiting for hosts",
    "straggler": "replica {replica} is slow",
    "fault_injected": "injecting {kind} into replica {replica} at step {step} ({phase})",
    "update_rejected": "replica {replica}'s update at step {step} was left out",
    "state_corrupt": "replica {replica}'s state was corrupt at step {step}",
    "sync_retried": "retrying the sync at step {step}",
    "replica_excused": "going on without replica {replica} for now",
    "replica_readmitted": "replica {replica} may rejoin",
    "replica_given_up": "gave up on replica {replica}",
    "job_resized": "scaling from {previous} to {num_replicas}",
    "replica_draining": "draining replica {replica}",
    "replica_left": "replica {replica} has left ({reason})",
    "host_drained": "draining host {host}",
    "save_requested": "saving the next commit, as asked",
    "alert": "alert",
    "rollback": "rolling back to step {step}",
    "line_skipped": "left out a line",
    "bad_batch": "bad data",
    "config_changed": "{key} changes from {old} to {new}",
    "note": "note",
    "hosts_checked": "the hosts train on",
    "host_retired": "retired host {host}",
    "host_reinstated": "host {host} may be checked and used again",
    "donor_failing": "replica {replica} fails every joiner",
    "job_restarted": "restarting the job",
    "checkpoint": "saved step {step} to {path}",
    "checkpoint_failed": "could not save step {step}",
    "checkpoint_skipped": "skipped checkpoint {path}",
    "checkpoint_set_aside": "set aside checkpoint {path}",
    "exported": "exported step {step} to {path}",
    "stop_requested": "stopping",
}


class _Fields(dict[str, object]):
    def __missing__(self, key: str) -> str:
        return "?"


def describe_event(event: RawEvent) -> str | None:
    """One line about the event, or None if it is routine or `describe_fact` covers it."""
    name = text(event, "event")
    template = _TEMPLATES.get(name)
    if name == "replica_rejoined" and text(event, "reason") not in ("", "restart"):
        template = "replica {replica} refetched its {reason} state from replica {donor}"
    elif name == "checkpoint" and event.get("is_rescue") is True:
        template = "rescued step {step}, the last copy of the model, to {path}"
    elif name == "batch_skipped":
        template = "replica {replica} skipped batches " + " up to ".join(
            str(batch) for batch in items(event, "batches") if isinstance(batch, int)
        )
    detail = text(event, "detail")
    if name == "waiting" and detail.startswith("waiting "):
        return one_line(detail)
    return None if template is None else with_detail(template.format_map(_Fields(event)), detail)


def with_detail(line: str, detail: str) -> str:
    detail = brief(detail)
    return one_line(f"{line}: {detail}" if detail else line)


def describe_fact(fact: Fact) -> str | None:
    if isinstance(fact, FailureRecord):
        where = f" on {', '.join(fact.hosts)}" if fact.hosts else ""
        if fact.cause in BLAMELESS_CAUSES:
            return with_detail(f"{fact.who} ended{where} ({fact.cause})", gist(fact.detail))
        line = with_detail(f"{fact.who} failed{where} ({fact.cause})", gist(fact.detail))
        return line + (f"; see {fact.log}" if fact.log else "")
    if isinstance(fact, Recovery) and fact.seconds is not None:
        source = "" if fact.donor is None else f", with state from replica {fact.donor}"
        return f"{fact.failure.who} is back after {duration(fact.seconds)}{source}"
    if isinstance(fact, RewindRecord):
        return f"the job goes back to step {fact.step}"
    return None
