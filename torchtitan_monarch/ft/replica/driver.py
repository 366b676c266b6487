"""The replica's state machine on rank 0, its Lighthouse, and the queues for its effects."""

import base64
import hmac
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Generic, TypeVar, assert_never

import msgspec
from torchft.coordination import LighthouseClient, QuorumMember

from torchtitan_monarch import background, net
from torchtitan_monarch.access.gate import REPORT_SECONDS, RefusalLog
from torchtitan_monarch.access.handshake import sign
from torchtitan_monarch.ft.lighthouse import Lighthouse
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.messages import VERSION, Addresses, Ballot, Donor
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica import machine
from torchtitan_monarch.ft.protocol.replica.state import ReplicaState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.replica.rendezvous import open_store

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.1
_PROBE_SECONDS = 2.0
_HEARTBEAT_SECONDS = 0.1
_CALL_TIMEOUT = timedelta(seconds=2)
# A request that timed out still counts towards the next quorum, which would then wait for us in vain.
_QUORUM_TIMEOUT = timedelta(days=20)
_KEY = f"ballot{VERSION}"
_BALLOTS = msgspec.msgpack.Decoder(Ballot)


class BroadcastQueue(Generic[T]):
    """A broadcast queue gives every rank of a replica the same items in the same order.

    Rank 0 fills it, from any thread. One thread on each rank takes from it, and may use its `ranks`.
    """

    def __init__(self) -> None:
        self.ranks = Ranks()
        self._queue: queue.SimpleQueue[T | None] = queue.SimpleQueue()

    def put(self, item: T) -> None:
        self._queue.put(item)

    def take(self) -> T | None:
        """Wait for the next item. Return None once the queue is closed."""
        return self.ranks.from_first(self._queue.get)

    def is_empty(self) -> bool:
        return self.ranks.from_first(self._queue.empty)

    def serve(self, carry_out: Callable[[T], None]) -> None:
        """Pass on each item, until the queue is closed."""
        while (item := self.take()) is not None:
            carry_out(item)

    def close(self) -> None:
        self._queue.put(None)


class Driver:
    """The driver runs the replica's state machine, and passes each effect to the thread that carries it out.

    Every rank has a driver, for its three queues. Only rank 0's has the machine, and the others drop what
    is posted to them. Whichever thread has an event runs the machine, under a lock. No effect blocks it.
    """

    def __init__(self, context: RankContext, device_type: str, *, sums_gradients: bool) -> None:
        self.trainer_queue: BroadcastQueue[fx.TrainerEffect | fx.Reduce | fx.Confirm] = BroadcastQueue()
        self.collective_queue: BroadcastQueue[fx.CollectiveEffect] = BroadcastQueue()
        self.signal_queue: BroadcastQueue[fx.SignalEffect | fx.End] = BroadcastQueue()
        self._context = context
        # Two communicators of one library can deadlock unless all ranks use them in one order. So the
        # thread that runs the replica's own collectives then runs those between replicas too.
        own_backend = "gloo" if device_type == "cpu" else "nccl"
        shares_library = self.trainer_queue.ranks.size > 1 and context.backend == own_backend
        self._reduces_between_steps = sums_gradients or shares_library
        self._lock = threading.Lock()
        self._state: ReplicaState | None = None
        self._spare_lighthouse: Lighthouse | None = None
        self._session: LighthouseSession | None = None
        # A standing quorum stops its heartbeats, and may soon need them again. Under a new id, it would
        # then wait for the old id to time out.
        self._lasting_id = _new_voter_id() if sums_gradients else None
        self._quorum_seconds = 0.0
        self._hurried_task = 0

    def open(self, state_server: str) -> None:
        """Make the machine, and the servers that it names to its peers. Every rank calls this."""
        ranks = self.trainer_queue.ranks
        state_servers = tuple(ranks.gather(state_server))
        if ranks.rank != 0:
            return
        self._store = open_store(self._context.host)
        self._spare_lighthouse = Lighthouse(self._context.host)
        addresses = Addresses(
            state=state_servers,
            store=f"{self._store.host}:{self._store.port}",
            lighthouse=self._spare_lighthouse.new_url(),
        )
        self._state = ReplicaState(rules=self._context.rules, addresses=addresses)

    def start(self) -> None:
        """Begin to give the machine the roster's messages, and the time."""
        if self._state is None:
            return
        # The link outlives its errors, but a step of the machine that raised has lost its effects.
        self._context.link.subscribe(lambda event: background.run_vital("link", lambda: self.post(event)))
        background.start_vital("tick", self._keep_ticking)

    def close(self) -> None:
        if self._spare_lighthouse is not None:
            self._spare_lighthouse.close()

    def post(self, event: ev.ReplicaEvent) -> None:
        """Run the machine on one event, and send its effects on their way."""
        with self._lock:
            before = self._state
            if before is None:
                return
            self._state, effects = machine.step(before, event, time.monotonic())
            if before.phase == "voting":
                self._quorum_seconds += self._state.now - before.now
            elif isinstance(event, ev.Offered):
                self._quorum_seconds = 0.0
            for effect in effects:
                self._route(effect)

    @property
    def quorum_seconds(self) -> float:
        """The time for which the latest sync has waited for quorums."""
        return self._quorum_seconds

    def is_hurried(self, task: int) -> bool:
        """Return whether the machine has told this `Train` to cut its round short. Only rank 0 knows."""
        return self._hurried_task == task

    def _keep_ticking(self) -> None:
        while self._state is not None and self._state.phase != "ended":
            self.post(ev.PreemptionNoticed() if self._context.link.has_notice else ev.ReplicaTick())
            time.sleep(_TICK_SECONDS)

    def _route(self, effect: fx.ReplicaEffect) -> None:
        if isinstance(effect, fx.End):
            self.signal_queue.put(effect)
            self.trainer_queue.put(effect)
            self.signal_queue.close()
            self.collective_queue.close()
        elif isinstance(effect, fx.SignalEffect):
            self.signal_queue.put(effect)
        elif isinstance(effect, fx.Reduce | fx.Confirm) and self._reduces_between_steps:
            self.trainer_queue.put(effect)
        elif isinstance(effect, fx.CollectiveEffect):
            self.collective_queue.put(effect)
        elif isinstance(effect, fx.TrainerEffect):
            self.trainer_queue.put(effect)
        else:
            self._carry_out(effect)

    def _carry_out(self, effect: fx.DriverEffect) -> None:
        match effect:
            case fx.ReportStatus(status):
                self._context.link.client.send(status)
            case fx.LogEvent(event):
                self._context.link.emit(event)
            case fx.SendHeartbeats(url):
                if self._session is not None:
                    self._session.leave()
                self._session = None
                if url:
                    token = self._context.token
                    self._session = LighthouseSession(url, token, self._on_heartbeat, self._lasting_id)
            case fx.RequestQuorum():
                if self._session is not None:
                    background.start_vital("quorum", partial(self._request_quorum, self._session, effect))
            case fx.Hurry(task):
                self._hurried_task = task
            case fx.Probe(peers):
                background.start_vital("probe", lambda: self.post(ev.Probed(_find_unreachable(peers))))
            case _:
                assert_never(effect)

    def _on_heartbeat(self, is_answered: bool) -> None:
        self.post(ev.HeartbeatChanged(is_answered))

    def _request_quorum(self, session: "LighthouseSession", request: fx.RequestQuorum) -> None:
        if request.delay_seconds:
            time.sleep(request.delay_seconds)
        with self._lock:
            is_current = self._state is not None and self._state.task == request.task
        if is_current:
            with profiler_span("ft::sync::quorum"):
                ballots = session.ask(request.ballot)
            self.post(ev.QuorumAnswered(request.task, ballots))


class LighthouseSession:
    """A session sends heartbeats to one Lighthouse, whose quorums then wait for the replica until `leave`.

    The session uses `torchft.coordination`, the layer beneath `torchft.Manager`. The `Manager` hides who is
    in a quorum, chooses donors by step number alone, listens on every interface, cannot be interrupted while
    it connects a group, and goes on sending heartbeats for a process that hangs.

    The Lighthouse serves anyone, so each ballot is signed for its URL and its sender's id. A stranger can
    then only repeat a ballot where it was cast, which the protocol takes for a late ballot.

    Its own `heartbeat` thread makes the client, `quorum` threads call `ask`, and any thread calls `leave`.
    """

    def __init__(
        self, url: str, secret: str, on_heartbeat: Callable[[bool], None], voter_id: str | None = None
    ) -> None:
        """`on_heartbeat` is told each time that the Lighthouse stops answering, or answers again."""
        self._url = url
        self._secret = secret
        self._refusals = RefusalLog(f"A replica at the Lighthouse {url}")
        self._on_heartbeat = on_heartbeat
        self._id = voter_id or _new_voter_id()
        self._client: LighthouseClient | None = None
        self._changed = threading.Condition()
        self._has_left = False
        self._warned_at = float("-inf")
        background.start_vital("heartbeat", self._keep_beating)

    def leave(self) -> None:
        with self._changed:
            self._has_left = True
            self._changed.notify_all()

    def ask(self, ballot: Ballot) -> tuple[Ballot, ...] | None:
        """Wait for a quorum. Return every member's ballot, or None if the request has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_left or self._client is not None)
            client = self._client
            if self._has_left or client is None:
                return None
        text = base64.b64encode(msgspec.msgpack.encode(ballot)).decode()
        data = {_KEY: text, "signature": self._sign(self._id, text)}
        try:
            quorum = client.quorum(self._id, _QUORUM_TIMEOUT, step=ballot.parent.index, data=data)
        except (RuntimeError, TimeoutError) as error:
            if time.monotonic() - self._warned_at > REPORT_SECONDS:  # A stranger can fail every answer.
                self._warned_at = time.monotonic()
                logger.warning("Lost the Lighthouse at %s: %s", self._url, error)
            return None
        ballots = (self._ballot_of(member) for member in quorum.participants)
        return tuple(ballot for ballot in ballots if ballot is not None)

    def _ballot_of(self, member: QuorumMember) -> Ballot | None:
        """Return the member's ballot, or None for a stranger, whose data may be any JSON."""
        data = member.data
        if not isinstance(data, dict):
            data = {}
        signature = data.get("signature")
        text = data.get(_KEY)
        if isinstance(signature, str) and isinstance(text, str) and signature.isascii():
            expected = self._sign(member.replica_id, text)
            if hmac.compare_digest(signature, expected):
                return _BALLOTS.decode(base64.b64decode(text))
        self._refusals.add("a ballot", "it is not signed with this job's secret")
        return None

    def _sign(self, sender: str, text: str) -> str:
        return sign(self._secret, "ballot", self._url, sender, text).hex()

    def _keep_beating(self) -> None:
        was_answered = True
        while not self._has_left:
            client = self._client
            try:
                client = client or LighthouseClient(self._url.partition("#")[0], _CALL_TIMEOUT)
                client.heartbeat(self._id, _CALL_TIMEOUT)
            except (RuntimeError, TimeoutError):
                client = None
            is_answered = client is not None
            if is_answered != was_answered and not self._has_left:
                was_answered = is_answered
                self._on_heartbeat(is_answered)
            with self._changed:
                self._client = client
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._has_left, _HEARTBEAT_SECONDS)


def _new_voter_id() -> str:
    return f"replica:{secrets.token_hex(8)}"


def _find_unreachable(peers: tuple[Donor, ...]) -> tuple[int, ...]:
    """Return the slots whose link is down. The kernel accepts a connection for a paused process too."""

    def connect(address: str) -> None:
        socket.create_connection(net.split_address(address), _PROBE_SECONDS).close()

    tries = {
        peer.member.slot: background.in_background("probe", partial(connect, peer.addresses[0]))
        for peer in peers
    }
    return tuple(slot for slot, attempt in tries.items() if attempt.exception() is not None)
