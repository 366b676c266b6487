"""The controller is the process that the user starts. It hosts the roster, and keeps the replicas running.

Read it in this order:

- `main.py` takes the run folder, starts the scheduler, and runs the loop until the job has a result.
- `fleet.py` is one tick of that loop. It connects the roster to the job's processes.
- `host_driver.py` carries out the effects of the hosts' machine, which is in `ft/protocol/hosts/`.
- `meshes.py` and `spawners.py` pass those effects to Monarch, which runs in `spawner_main.py`.
"""
