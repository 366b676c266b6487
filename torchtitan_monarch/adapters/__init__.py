"""The only importers of a training framework."""
