"""Jobs with no controller: torchrun starts the replicas, and the `lighthouse` command hosts the roster."""
