"""This package holds every private upstream name and monkeypatch that the launcher uses.

Each patch gives its reason, and the condition for its removal. Importing a module here imports neither
Monarch nor torch, because a template must stay free of Monarch and an agent of torch.
"""
