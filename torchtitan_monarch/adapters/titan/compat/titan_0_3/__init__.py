"""This package makes TorchTitan 0.3 look like 0.4, and is imported only if 0.3 is installed.

Each public function stands in for the one of the same name in the adapter, whose docstring says what it does.
"""
