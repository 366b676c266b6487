"""The simulated Lighthouse and TorchFT's get the same requests and heartbeats, and must answer alike."""

import threading
import time
from datetime import timedelta

import pytest
from simulator.quorums import Lighthouse
from torchft.coordination import LighthouseClient

from torchtitan_monarch.ft import lighthouse

TIMEOUT = lighthouse.HEARTBEAT_TIMEOUT_MS / 1000
SETTLE_SECONDS = 0.2
SCRIPTS = {
    "waits for all with heartbeats": "+a +b +c ?a ?b ?c",
    "does not wait for a newcomer": "+a +b ?a ?b +c ?a ?b ?c ?a ?b",
    "a ballot replaces the one before": "+a +b ?a ?a ?b",
    "leaves out the silent, and keeps their requests": "+a +b +c ?b -b ~ ?a ?c +b ?a ?c",
}


class Simulated:
    def __init__(self):
        self.model, self.now, self.answers = Lighthouse("", "", TIMEOUT), 0.0, {}

    def do(self, number, verb, id):
        if verb == "+":
            self.model.start_heartbeats(id)
        elif verb == "-":
            self.model.stop_heartbeats(id, self.now)
        elif verb == "?":
            self.model.ask(id, number, number, self.now)
        self.now += TIMEOUT + SETTLE_SECONDS if verb == "~" else SETTLE_SECONDS
        ballots, callers = self.model.form_quorum(self.now)
        self.answers |= dict.fromkeys(callers, sorted(ballots))


class Real:
    def __init__(self, url):
        self.url, self.beating, self.answers, self.is_over = url, set(), {}, threading.Event()
        self.threads = [threading.Thread(target=self._beat)]
        self.threads[0].start()

    def _client(self):
        return LighthouseClient(self.url, timedelta(seconds=30))

    def _beat(self):
        client = self._client()
        while not self.is_over.wait(0.05):
            for id in list(self.beating):
                client.heartbeat(id)

    def _ask(self, client, number, id):
        quorum = client.quorum(id, timedelta(seconds=30), data={"number": number})
        self.answers[number] = sorted(member.data["number"] for member in quorum.participants)

    def do(self, number, verb, id):
        if verb == "+":
            self._client().heartbeat(id)
            self.beating.add(id)
            return
        if verb == "-":
            self.beating.remove(id)
        elif verb == "?":
            self.threads.append(threading.Thread(target=self._ask, args=(self._client(), number, id)))
            self.threads[-1].start()
        time.sleep(TIMEOUT + SETTLE_SECONDS if verb == "~" else SETTLE_SECONDS)


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_both_form_the_same_quorums(monkeypatch, script):
    """`+` starts heartbeats, `-` stops them, `?` asks, and `~` lets the heartbeat timeout pass."""
    monkeypatch.setattr(lighthouse, "ONE_HOST_HEARTBEAT_TIMEOUT_MS", lighthouse.HEARTBEAT_TIMEOUT_MS)
    server = lighthouse.Lighthouse("127.0.0.1")
    real, simulated = Real(server.url), Simulated()
    try:
        for number, word in enumerate(script.split()):
            real.do(number, word[0], word[1:])
            simulated.do(number, word[0], word[1:])
        for thread in real.threads[1:]:
            thread.join()
    finally:
        real.is_over.set()
        real.threads[0].join()
        server.close()
    assert real.answers == simulated.answers and len(real.answers) == script.count("?")
