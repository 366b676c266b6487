"""A rank reports from its pulse, training and sync threads at once, through one real Monarch port."""

import subprocess
import sys

SCRIPT = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from monarch.actor import Channel
from torchtitan_monarch.launcher import messages, monarch_settings

monarch_settings.apply()
port, receiver = Channel.open()
send = messages.sender(port)
sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(send, [messages.Report("worker", rank, "pulse") for rank in range(2000)]))
print(len({receiver.recv().get().rank for _ in range(2000)}), flush=True)
os._exit(0)
"""


def test_threads_lose_no_report():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout == "2000\n", result.stderr
