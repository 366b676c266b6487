"""The second launcher has no controller: the user starts each replica with a torchrun of its own.

command.py      the `lighthouse` command, which hosts the roster and the Lighthouse
context.py      a rank, which asks that roster for its slot and writes the job's events
copy_store.py   the process that keeps a node's memory copies while the agent restarts its ranks
peers.py        how a new roster finds the job's processes, and tells the live from the dead
"""
