"""Injects the faults of `[chaos]`, so that a user can rehearse failures.

The controller keeps the `plan`, and a rank carries out the `faults` that are due.
"""
