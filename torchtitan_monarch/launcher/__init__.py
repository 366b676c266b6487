"""This package starts a job's processes, watches them, and replaces those that fail.

- `controller/` is the process that the user starts. It hosts the roster, and keeps the replicas running.
- `schedulers/` get hosts for the controller, from this machine or from a cluster.
- `host/` is what runs on each host beside the ranks: a daemon, a Monarch worker, an agent and a template.
- `rank/` is the Monarch actor in which a rank trains.
- `torchrun/` is the second launcher, for replicas that the user starts with torchrun.
- `patches/` has every private name of Monarch and torch that the launcher uses.

The files at this level serve several of those processes.
"""
