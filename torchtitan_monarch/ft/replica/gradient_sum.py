"""The sum of one step's gradients over the replicas, made in the gradients' own memory."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from torchtitan_monarch.ft.methods.gradients import Bucket
from torchtitan_monarch.ft.patches import private_names, watched_gradients
from torchtitan_monarch.ft.replica.group import PendingAllReduce, ReplicaGroup
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.tallies import ReduceOp

# A weight of this many elements is worth an all-reduce of its own. Smaller ones are packed together.
LARGE_ELEMENTS = 1 << 22
# The longest all-reduce in place, and the longest piece of a large gradient that has to be copied.
_MESSAGE_ELEMENTS = 1 << 26
_COPIED_ELEMENTS = 1 << 23


class SumStream:
    """On a GPU, the stream on which buckets are packed, summed and unpacked, beside the backward pass.

    The stream runs one bucket at a time, so one buffer serves all the gradients that have to be copied.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)

    def buffer(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Call this on the stream."""
        num_bytes = size * dtype.itemsize
        if len(self._buffer) < num_bytes:
            self._buffer = self._buffer.new_empty(num_bytes)
        return self._buffer[:num_bytes].view(dtype)


class _Message(NamedTuple):
    """An all-reduce that has begun, and what is left to do once it is complete."""

    box: list[PendingAllReduce]
    packed: torch.Tensor
    unpack_to: Sequence[torch.Tensor] = ()


class GradientSum:
    """One try at summing a step's gradients, with each bucket sent as soon as it is complete.

    A large gradient is summed in place. Small ones are packed, and 16-bit ones are widened, through a buffer
    of one bucket's size. So the sum needs no copy of the gradients, and a try that fails has spoiled them.

    With NCCL all of this is queued on the device, and the host does not wait until `finish`. An all-reduce
    that is aborted may write until its kernel ends, and `join_stream` puts all later work behind that. Gloo
    may write at any later time, so the gradients of a failed try must be let go of, and never zeroed.

    The backward pass itself issues the collectives, so each rank has them in one order with FSDP's.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        buckets: Sequence[Bucket],
        stream: SumStream | None,
        *,
        scale: float,
        is_static: bool,
        riders: Sequence[torch.Tensor] = (),
    ) -> None:
        """Each gradient is first multiplied by `scale`. With `is_static` a CUDA graph holds its address.

        The `riders` are small flat tensors that are summed with the last bucket, and are not scaled.
        """
        self._riders = riders
        self.group = group
        self._buckets = buckets
        self._stream = stream
        self._scale = scale
        self._is_static = is_static
        self._num_sent = 0
        self._complete: set[int] = set()
        self._producers: set[torch.cuda.Stream] = set()
        """The streams on which gradients have been completed. FSDP has one of its own."""

        self._sent: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        """Each weight that has left during the pass, with its gradient and that gradient's version."""

        self._messages: deque[_Message] = deque()
        self._error: BaseException | None = None

    # During the backward pass

    def on_gradient_complete(self, weight: torch.Tensor) -> None:
        """Send, in order, each bucket that has all its gradients. An error is kept for later."""
        if self._stream is not None:
            self._producers.add(torch.cuda.current_stream())
        # Until this hook returns, autograd refers to a plain gradient's memory, which would look shared.
        if isinstance(weight, DTensor):
            self._complete.add(id(weight))
        while self._error is None and self._is_next_bucket_complete():
            bucket = self._buckets[self._num_sent]
            self._num_sent += 1
            try:
                self._send(bucket)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AssertionError) as error:
                self._error = error.with_traceback(None)
            for each in bucket:
                if each.grad is not None:
                    self._sent.append((each, each.grad, private_names.version_of(each.grad)))
                    watched_gradients.watch(each.grad)
        self._complete.add(id(weight))

    def was_too_early(self, completed_again: set[int]) -> bool:
        """Return whether a gradient has changed since it left. Call this when the passes are over."""
        for _, gradient, _ in self._sent:
            watched_gradients.unwatch(gradient)
        return any(
            weight.grad is not gradient
            or private_names.version_of(gradient) != version
            or id(weight) in completed_again
            for weight, gradient, version in self._sent
        )

    def _is_next_bucket_complete(self) -> bool:
        if self._num_sent >= len(self._buckets) - 1:  # The last waits for its riders, until the pass is over.
            return False
        return self._complete.issuperset(map(id, self._buckets[self._num_sent]))

    # After the pass

    def send(self, buckets: Sequence[Bucket]) -> None:
        """Send those of these buckets that have not left yet."""
        if self._error is not None:
            raise self._error
        if buckets is self._buckets:
            buckets = buckets[self._num_sent :]
            self._num_sent = len(self._buckets)
        for bucket in buckets:
            self._send(bucket, self._riders if bucket is self._buckets[-1] else ())

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, check: Callable[[], None]) -> None:
        """Reduce a tensor that nothing else refers to. Later work on the current stream sees the result."""
        box = [self.group.begin_all_reduce(tensor, op)]
        if self.group.is_on_stream(tensor):
            self.group.block_stream(box[0])
            self._messages.append(_Message(box, tensor))
        else:
            self.group.finish(box, check)

    def join_stream(self) -> None:
        """Put all that the current stream does from now on behind the buckets."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream.stream)

    @property
    def needs_host(self) -> bool:
        """Whether the gradients hold the sum only after `finish`, and not already after `join_stream`."""
        return any(not self.group.is_on_stream(message.packed) for message in self._messages)

    @property
    def is_finished(self) -> bool:
        """Whether every all-reduce that has begun is complete, so that the group is still in step."""
        return not self._messages and self._num_sent in (0, len(self._buckets))

    def finish(self, check: Callable[[], None], on_progress: Callable[[], None]) -> None:
        """Wait for all that has been sent, and raise if any of it has failed. `check` may raise meanwhile."""
        while self._messages:
            box, packed, unpack_to = self._messages.popleft()
            self.group.finish(box, check)
            _unpack(packed, unpack_to)
            on_progress()

    def drop(self) -> None:
        """Let go of the all-reduces, because Gloo closes its sockets only when the last handle goes."""
        self._messages.clear()

    # One bucket

    @torch.no_grad()
    def _send(self, bucket: Bucket, riders: Sequence[torch.Tensor] = ()) -> None:
        self._unshare(bucket)
        flats = [_flat_gradient(weight) for weight in bucket]
        with self._on_stream():
            small: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
            for weight, flat in zip(bucket, flats, strict=True):
                if not len(flat):
                    continue
                if weight.numel() < LARGE_ELEMENTS:
                    small.setdefault((flat.dtype, flat.device), []).append(flat)
                    continue
                is_widened = self._dtype_to_send(flat) != flat.dtype
                for piece in flat.split(_COPIED_ELEMENTS if is_widened else _MESSAGE_ELEMENTS):
                    self._send_message([piece])
            if riders:
                self._send_message(small.pop((riders[0].dtype, riders[0].device), []), riders)
            for each in small.values():
                self._send_message(each)

    def _unshare(self, bucket: Bucket) -> None:
        """Autograd may hand a weight memory that the pass has yet to read, or that another weight has too."""
        for weight in bucket:
            gradient = weight.grad
            if gradient is None or self._is_static or isinstance(gradient, DTensor):
                continue
            if gradient.is_sparse:
                weight.grad = gradient.to_dense()
            elif private_names.shares_memory(gradient):
                weight.grad = gradient.clone()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        stream = self._stream.stream
        for producer in self._producers | {torch.cuda.current_stream()}:
            stream.wait_stream(producer)
        self._producers.clear()
        with torch.cuda.stream(stream):
            yield

    def _dtype_to_send(self, flat: torch.Tensor) -> torch.dtype:
        """A ring rounds its running sum at each member. With two, that is the one rounding of the result."""
        return torch.float32 if flat.dtype.itemsize < 4 and self.group.size > 2 else flat.dtype

    def _send_message(self, gradients: list[torch.Tensor], riders: Sequence[torch.Tensor] = ()) -> None:
        flats = [*gradients, *riders]
        first = flats[0]
        dtype = self._dtype_to_send(first)
        is_on_stream = self.group.is_on_stream(first)
        # Riders and a graph's gradients cannot be let go of, so Gloo must never have them.
        may_lend = is_on_stream or not (self._is_static or riders)
        is_in_place = len(flats) == 1 and dtype == first.dtype and may_lend
        if is_in_place:
            packed = first
        elif is_on_stream:
            assert self._stream is not None
            packed = torch.cat(flats, out=self._stream.buffer(sum(map(len, flats)), dtype))
        else:
            packed = torch.cat(flats).to(dtype)
            if packed.is_cuda:  # It is unpacked, and then freed, on the trainer's stream.
                packed.record_stream(torch.cuda.default_stream())
        if self._scale != 1.0:
            packed[: sum(map(len, gradients))].mul_(self._scale)
        box = [self.group.begin_all_reduce(packed)]
        unpack_to = () if is_in_place else flats
        if is_on_stream:
            self.group.block_stream(box[0])
            _unpack(packed, unpack_to)
            unpack_to = ()
        self._messages.append(_Message(box, packed, unpack_to))


def _flat_gradient(weight: torch.Tensor) -> torch.Tensor:
    """An unused weight gets zeros, since another replica may have used it."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))
    return tensors.local(weight.grad)


def _unpack(packed: torch.Tensor, flats: Sequence[torch.Tensor]) -> None:
    if len(flats) == 1:
        flats[0].copy_(packed)
    elif flats:
        torch.split_with_sizes_copy(packed.to(flats[0].dtype), list(map(len, flats)), out=list(flats))
