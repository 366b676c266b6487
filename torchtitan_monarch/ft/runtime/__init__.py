"""Carries out what the protocol decides."""
