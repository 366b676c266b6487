"""The code of a rank's process."""
