"""Trains two real replicas through a SIGKILL. It needs no GPU."""

import tempfile
import unittest

from torchtitan_monarch.config.schema import Fault
from torchtitan_monarch.observe.events import read_events
from torchtitan_recipes.monarch.llama3 import llama3_debugmodel


class TestKillAndHeal(unittest.TestCase):
    def test_a_killed_replica_heals_from_its_peer(self):
        config = llama3_debugmodel(seq_len=16)
        config.dump_folder = self.enterContext(tempfile.TemporaryDirectory())
        config.chaos.enable = True
        config.chaos.faults = [Fault(kind="kill", replica=1, step=4)]
        # Otherwise so short a job could end before the replacement is back.
        config.fault_tolerance.min_replica_size = 2

        config.build().train()

        def events(name, **fields):
            wanted = {"event": name, **fields}.items()
            return [e for e in read_events(config.dump_folder) if wanted <= e.items()]

        self.assertTrue(events("replica_rejoined", replica=1, donor=0))
        self.assertEqual(len(events("replica_started", replica=0)), 1)
        first, second = events("commit", step=config.training.steps)
        self.assertEqual(first["digest"], second["digest"])
        losses = [step["loss"] for step in events("step", replica=0)]
        self.assertLess(losses[-1], losses[0] - 1)


if __name__ == "__main__":
    unittest.main()
