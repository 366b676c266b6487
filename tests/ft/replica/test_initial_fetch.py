"""Only a few replicas read what a job starts from, and the others wait for as long as that advances."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import hf_models
import pytest
from hf_models import TEXT, tables_for
from state_donors import joiner

from torchtitan_monarch.ft.replica.donor import IDLE_SECONDS
from torchtitan_monarch.ft.replica.initial_fetch import await_reader

# A real state server, whose process reads a file until it is told to stop, and has a state once told again.
READER = """
import select, sys
import torch
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.transport import open_server
settings = FaultToleranceConfig(transport="tcp")
model = torch.nn.Linear(2, 2)
state = SharedState([model], [torch.optim.AdamW(model.parameters())], torch.device("cpu"), settings)
state.adopt_ledger(Ledger(Commit(commit_index=CommitIndex(1, 0), step=0)))
donor = DonorState(state, lambda: None)
server = open_server(donor, host="127.0.0.1", token="secret", device=torch.device("cpu"), settings=settings)
print(server.address, flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    with open(sys.argv[1], "rb") as file:
        file.read()
input()
input()
donor.offer_if_whole()
sys.stdin.read()
"""
ONE_RANK = SimpleNamespace(gather=lambda value: [value])


def test_a_reader_is_waited_for_while_it_reads_and_no_longer(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(1 << 20))
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        command = [sys.executable, "-c", READER, tmp_path / "weights"]
        reader = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(reader.kill)
        client = joiner(reader.stdout.readline().strip(), transport="tcp")

        waiting = pool.submit(await_reader, [client], ONE_RANK, 3.0)
        time.sleep(7)  # The wait must outlast its patience, which is the subject here.
        assert not waiting.done()
        print(file=reader.stdin, flush=True)
        assert waiting.result(60) is None

        print(file=reader.stdin, flush=True)
        dead = joiner("127.0.0.1:0", transport="tcp")
        assert await_reader([dead, client], ONE_RANK, 600.0) == 1
        assert IDLE_SECONDS not in client.manifest()


@pytest.mark.parametrize("method", ["none", "diloco"])
def test_a_pretrained_model_comes_from_the_readers_and_trains_as_if_all_had_read_it(
    new_job, tmp_path, method
):
    model = hf_models.make(tmp_path / "model", num_hidden_layers=1)
    tables = tables_for(tmp_path, model, TEXT, 32, 8) | {"fault_tolerance": {"semi_sync_method": method}}
    control = new_job(**tables).start()
    job = new_job(**tables | {"base": tables["base"] | {"module": "one_reader_recipe", "config": "tiny"}})
    job.start().finish()
    control.finish()

    reader, other = sorted(job.events("restored"), key=lambda event: event["replica"])
    assert other["is_from_peers"] and "is_from_peers" not in reader
    assert reader["path"] == other["path"] == control.events("restored")[0]["path"]
    assert not any("is_from_peers" in event for event in control.events("restored"))
    digest = control.events("commit", step=8)[0]["digest"]
    assert digest and job.events("commit", step=8)[0]["digest"] == digest
