"""What only TorchTitan 0.4 needs."""
