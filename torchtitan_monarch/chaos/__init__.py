"""Faults to rehearse with."""
