"""A TCP link joins each process of a job to the roster's host. Nothing here imports torch.

`wire.py` has the messages, `server.py` and `client.py` the two ends, and `rank.py` a rank's use of them.
"""
