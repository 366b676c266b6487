"""The agent is the actor that runs on each host beside the host's ranks."""

import functools
import time

from monarch.actor import Actor, endpoint

from torchtitan_monarch import background, rocm
from torchtitan_monarch.chaos import faults
from torchtitan_monarch.ft.memory.wire import StoreTerms
from torchtitan_monarch.ft.protocol.watchdog import Pulse
from torchtitan_monarch.ft.roster.link.client import LinkClient
from torchtitan_monarch.ft.roster.link.wire import Hello, RankDied
from torchtitan_monarch.launcher import processes, stacks
from torchtitan_monarch.launcher.host import copy_store, proxy
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.launcher.schedulers.base import Placement

_PULSE_SECONDS = 1.0
_WATCH_SECONDS = 0.02
_EXIT_SECONDS = 10.0


class AgentActor(Actor):
    """Does on its host what a hung or dead rank cannot. The agent never imports torch.

    Monarch calls the endpoints one at a time. A `watch` thread only reads `_watched`, to learn that it is to
    end.
    """

    def __init__(self, hello: Hello, secret: str, controller: str) -> None:
        self._client = LinkClient(lambda message: None, lambda: None)
        self._client.open(controller, secret, lambda: hello)
        background.keep_running("pulse", self._keep_pulsing)
        self._dying: list[ProcessId] = []
        self._stacks: list[stacks.StackReader] = []
        self._watched = ""

    @endpoint
    def introduce_store(self, terms: StoreTerms) -> None:
        copy_store.introduce(terms)

    @endpoint
    def await_template(self, seconds: float) -> bool:
        return proxy.await_template(seconds)

    @endpoint
    def watch(self, name: str, first_rank: int, ranks: list[ProcessId]) -> None:
        """Report the first of this host's ranks to die. Monarch would take minutes."""
        self._watched = name
        self._stacks = [stacks.StackReader(process) for process in ranks]

        def keep_watching() -> None:
            while True:
                ended = {rank: processes.how_ended(p) for rank, p in enumerate(ranks, first_rank)}
                if self._watched != name:
                    return
                for rank, detail in ended.items():
                    if detail is not None:
                        return self._client.deliver(RankDied(name=name, rank=rank, detail=detail))
                time.sleep(_WATCH_SECONDS)

        background.keep_running("watch", keep_watching)

    @endpoint
    def kill(self, ranks: list[ProcessId], dump_stacks: bool) -> list[str]:
        """Kill this host's ranks, and return the stacks of each, from its crash or from just now."""
        self._watched = ""
        readers, self._stacks = self._stacks, []
        if dump_stacks:
            stacks.request(readers)
        self._dying = [victim for process in ranks for victim in processes.kill_tree(process)]
        return [reader.take() for reader in readers]

    @endpoint
    def check(self, placement: Placement) -> rocm.DeviceFault | None:
        """Return what would keep a replica from starting here again, if anything."""
        await_exit = functools.cache(lambda: processes.wait_for_exit(self._dying, _EXIT_SECONDS))
        fault = rocm.probe_devices(placement.devices, placement.shares_devices, await_exit)
        if fault is None and not await_exit():
            return rocm.DeviceFault("a killed process does not exit", held_bytes=0)
        return fault

    @endpoint
    def lose_host(self) -> None:
        """Carry out a [chaos] fault on a host that has no rank to do it."""
        faults.lose_host()

    def _keep_pulsing(self) -> None:
        while True:
            self._client.send(Pulse())
            time.sleep(_PULSE_SECONDS)
