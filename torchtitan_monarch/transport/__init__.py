"""Moves state from a donor to a joiner."""
