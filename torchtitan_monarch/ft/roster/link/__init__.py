"""The TCP link between each process of a job and the roster. Nothing here imports torch."""
