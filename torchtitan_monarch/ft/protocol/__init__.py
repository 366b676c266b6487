"""The protocol's rules, as pure functions. Nothing here uses torch, a clock, a thread or a socket."""
