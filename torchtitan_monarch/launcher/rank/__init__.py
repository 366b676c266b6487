"""This package is a rank's process under the controller: its `actor`, and the `context` of its training."""
