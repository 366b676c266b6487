"""What only TorchTitan 0.3 needs."""
