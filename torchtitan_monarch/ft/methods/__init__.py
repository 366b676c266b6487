"""The sync methods: how replicas combine their work. Begin with `base.py`."""
