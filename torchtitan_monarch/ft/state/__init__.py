"""The tensors that replicas share, and the arithmetic on them."""
