import pytest
from simulator import runs
from simulator.scenario import Scenario


class Outcome:
    """This runs a scenario, which must pass every check, and gives a test what the job said."""

    def __init__(self, *lines):
        self.world = runs.run(Scenario.parse("\n".join(lines)), keeps_commits=True)
        self.result = self.world.results[-1] if self.world.results else None
        self.saved = self.world.storage.checkpoint

    def events(self, name, **fields):
        return [e for e in self.world.events if e["event"] == name and e.items() >= fields.items()]

    def values(self, name, *keys):
        return [e[keys[0]] if len(keys) == 1 else tuple(e[key] for key in keys) for e in self.events(name)]

    def commits_between(self, start, end):
        return [commit for commit in self.events("commit") if start < commit["time"] < end]

    def says(self, text):
        return any(text in detail for detail in self.values("waiting", "detail"))

    @property
    def is_unharmed(self):
        return not any(map(self.events, ["replica_failed", "job_restarted", "host_blamed"]))


@pytest.fixture
def play():
    return Outcome
