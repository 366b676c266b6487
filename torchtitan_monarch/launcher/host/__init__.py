"""This package has the processes that each host runs beside its ranks, in the order in which they start.

- On a cluster, the `daemon` leases the host to a controller, after the host has passed its `checks`.
- The Monarch worker (`__main__`) spawns the processes of each mesh, and runs the host's `copy_store`.
- The `agent` watches the ranks, reads their stacks, and kills them.
- For each rank the worker starts a `proxy`, which has the `template` fork the rank into `rank_main`.

A `pid_folder` records which processes are the host's, so that they can be ended after any crash.
"""
