"""Who may connect: the secrets, the handshake that proves one, and the gate in front of each listener."""
