"""The code of the processes that each host runs beside its ranks."""
