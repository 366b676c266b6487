"""The code of the controller's process."""
