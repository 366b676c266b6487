"""The fault-tolerance protocol, as one replica runs it."""
