"""Saving and restoring commits. `service.Checkpoints` carries out a replica's effects."""
