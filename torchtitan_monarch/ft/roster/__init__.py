"""The roster's host, its link to the replicas, and operators' requests. Nothing here imports torch."""
