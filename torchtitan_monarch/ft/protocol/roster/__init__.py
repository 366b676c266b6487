"""The roster's machine: slots, excusals, epochs, blame and the job's end. `machine.step` runs it."""
