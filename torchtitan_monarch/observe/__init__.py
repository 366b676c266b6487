"""The record of a run, and the views of it. Nothing here imports torch at import time.

events.py           Writes and reads events.jsonl, whose schema is `store.events`.
state.py            Folds the events into a job's state, with slots.py. The fold yields facts.py's facts.
job_metrics.py      The part of that fold that combines the replicas' losses, speeds and other scalars.
summary.py          Folds a whole record into series. incidents.py groups its failures.
explanations.py     Says what is wrong with a run, and what to do.
fault_cost.py       Says what a fault would cost a job.
console.py          The live view. notices.py and wording.py make its lines.
status.py, report.py, logs.py       The commands of those names.
exporters.py        Prometheus, and through scalars.py TensorBoard and W&B.
alerts.py           Delivers alerts.
background_file.py  Appends to a file without ever waiting for the storage.
"""
