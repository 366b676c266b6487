"""The record of a run, and views of it. Nothing here imports torch at import time."""
