"""The replica's machine. `machine.step` takes an event, and returns the next state and what to do."""
