"""The controller: starts, watches and replaces replicas through Monarch."""
