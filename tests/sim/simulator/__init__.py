"""The real replica and roster machines in a seeded world. See docs/simulator.md."""
