"""TorchTitan as the trainer of a replica."""
