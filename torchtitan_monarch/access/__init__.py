"""Decides who may connect: the secrets, the handshake that proves a secret, and the gate of each listener."""
