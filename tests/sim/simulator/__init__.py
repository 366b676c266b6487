"""The three real machines in a seeded world. See docs/simulator.md.

| File             | Holds                                                               |
|------------------|---------------------------------------------------------------------|
| `scenario.py`    | A job's settings and its faults, which decide a run                 |
| `plans.py`       | The scenario of each seed                                           |
| `runs.py`        | Runs a scenario, and shortens and describes one that fails          |
| `search.py`      | Tries every order of a sync's events                                |
| `world.py`       | The clock, the queue of what happens next, and the network          |
| `nodes.py`       | The state of processes, of the roster's host and of the run folder  |
| `checks.py`      | The six rules                                                       |
| `memory_checks.py` | The same rules, for memory copies                                 |
| `fleet_checks.py` | A seventh, for the use of hosts                                    |
| `faults.py`      | What each kind of fault does                                        |
| `operations.py`  | An operator's commands                                              |

The other files are models of the runtime, and carry out the machines' effects: `hosts.py` of the launcher,
`trainer.py` of the training thread, `quorums.py` of the Lighthouse, `collectives.py` of the process groups,
`healing.py` of the state transport, `storage.py` of the checkpoints, `leases.py` of the hosts, `fleet.py`
of the controller's use of them, `placement.py` of any other, and `stores.py` of their copy stores.
"""
