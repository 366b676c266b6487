"""Rank 0 collects the pulses of its replica's other ranks, so that the roster's host hears one for all."""

import time

from torchtitan_monarch import background, net
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.protocol.watchdog import Pulse
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import Hello, Welcome


class PulseRelay:
    def __init__(self, host: str, secret: str) -> None:
        self._loop = EventLoop()
        listener = net.listen(host)
        self.address = f"{host}:{listener.getsockname()[1]}"
        self._heard: dict[int, tuple[Pulse, float]] = {}
        self._server = LinkServer(
            "relay of pulses", listener, secret, self._loop, self._greet, self._on_message
        )
        background.keep_running("relay", self._run)

    def pulses(self) -> dict[int, tuple[Pulse, float]]:
        """Each rank's last one, with its age."""
        now = time.monotonic()
        return {rank: (pulse, now - heard_at) for rank, (pulse, heard_at) in self._heard.copy().items()}

    def _greet(self, hello: Hello) -> list[Message]:
        return [Welcome(roster="relay")]

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        if isinstance(message, Pulse):
            self._heard[rank] = (message, time.monotonic())

    def _run(self) -> None:
        while True:
            self._loop.run_for(3600)
