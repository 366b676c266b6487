"""Has the replicas share TorchTitan's validation, so that each reports what plain TorchTitan would.

Plain TorchTitan cuts the held-out data among all its data-parallel ranks. Here the ranks of one configured
replica make one *share*. Any replica can score any share, by running TorchTitan's own `validate` on it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.tools import utils

from torchtitan_monarch.adapters.session import Session
from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.data import for_shard
from torchtitan_monarch.adapters.titan.patches import validator as patches
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader, Validator
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.readers import Batch
from torchtitan_monarch.ft.roster.link.wire import Score

if TYPE_CHECKING:
    from torchtitan.components.data import TrainingMicrobatch

ModelParts = Sequence[torch.nn.Module]


class GlobalValidator:
    """Has the recipe's validator score the weights of the last commit, together with the other replicas.

    Only TorchTitan's own `validate` is shared. Whatever a subclass does around it, every replica does.
    """

    def __init__(self, inner: Validator, session: Session, batches_per_pass: int) -> None:
        self._inner = inner
        self._session = session
        self._batches_per_pass = batches_per_pass
        self._num_calls = 0
        """How often the validation under way has called TorchTitan's, as for several sets of data."""

        self._has_own_validate = False
        if isinstance(inner, Validator):
            self._has_own_validate = not type(inner).validate.__module__.startswith("torchtitan.")
            patches.replace_validate(inner, self._validate_together)

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def should_validate(self, step: int) -> bool:
        session = self._session
        if session.ending is not None or not session.has_whole_copy:
            return False
        if session.is_step_unfinished:  # The loop asks after a dropped step too, whose weights do not exist.
            return False
        # Where a bounded job ends is not known beforehand, so no `validator.freq` could name that step.
        return self._inner.should_validate(step) or session.is_at_bound

    def validate(self, model_parts: ModelParts, step: int) -> None:
        self._num_calls = 0
        with self._session.validation(step), self._with_even_ends():
            self._inner.validate(model_parts, step)

    def _with_even_ends(self) -> contextlib.AbstractContextManager[None]:
        """A subclass may read all the data in a loop of its own, in which the ranks must end together too."""
        inner = self._inner
        if not self._has_own_validate or inner.config.steps != -1:
            return contextlib.nullcontext()
        whole = _Share(0, 1, None, self._batches_per_pass)
        return patches.reading_from(inner, _ShareLoaderConfig(inner.dl_config, whole))

    def _validate_together(
        self, validate: Callable[[ModelParts, int], None], model_parts: ModelParts, step: int
    ) -> None:
        inner = self._inner
        self._num_calls += 1
        num_passes = None if inner.config.steps == -1 else inner.config.steps

        def score(number: int, num_shares: int) -> Score:
            share = _Share(number, num_shares, num_passes, self._batches_per_pass)
            loader = _ShareLoaderConfig(inner.dl_config, share)
            with patches.reading_from(inner, loader), patches.holding_losses(inner) as losses:
                _validate_if_possible(lambda: validate(model_parts, step), model_parts, loader)
            # In a pipeline, only the last stage knows the loss.
            knows_loss = getattr(inner, "pp_has_last_stage", None) is not False
            known = self._session.ranks.gather(losses if knows_loss else [])
            loss = next(itertools.chain(*known), 0.0)
            return Score(loss * loader.num_tokens, loader.num_tokens)

        total = self._session.score_with_peers(step, self._num_calls, score)
        if total is None:
            return
        if total.num_tokens == 0:
            raise ConfigError(
                "The held-out data is less than one batch, or has no label that counts; give "
                "validator.dataloader more, or lower training.local_batch_size."
            )
        inner.metrics_processor.log_validation(loss=total.loss_sum / total.num_tokens, step=step)


def _validate_if_possible(
    validate: Callable[[], None], model_parts: ModelParts, loader: _ShareLoaderConfig
) -> None:
    """TorchTitan raises if its data has no token that counts, but the other shares may have some."""
    modes = [(module, module.training) for part in model_parts for module in part.modules()]
    try:
        validate()
    except (AssertionError, ValueError, ZeroDivisionError):
        if not loader.is_read or loader.num_tokens:
            raise
        for module, is_training in modes:
            module.training = is_training


class _Share(NamedTuple):
    number: int
    num_shares: int
    num_passes: int | None
    """The passes that the validator makes. With None it reads all the data."""

    batches_per_pass: int


class _ShareLoaderConfig:
    """Builds the validator's loader for one share, and counts its tokens.

    The loader ends on all ranks at once, however unequal their shards are.
    """

    def __init__(self, inner: BaseDataLoader.Config, share: _Share) -> None:
        self._inner = inner
        self._share = share
        self._batch_tokens: list[int] = []
        self.is_read = False
        """Whether the validator has had all of the share."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    @property
    def num_tokens(self) -> int:
        """The tokens of the share's whole passes. Ranks that read the same data each count them."""
        share = self._share
        num_passes = len(self._batch_tokens) // share.batches_per_pass
        if share.num_passes is not None:
            num_passes = min(num_passes, share.num_passes)
        return sum(self._batch_tokens[: num_passes * share.batches_per_pass])

    def build(self, **arguments: object) -> Iterator[TrainingMicrobatch]:
        share = self._share
        with contextlib.ExitStack() as stack:
            for batch, num_tokens in _evened(self._open(arguments, stack)):
                self._batch_tokens.append(num_tokens)
                if share.num_passes is not None:
                    self.is_read = len(self._batch_tokens) >= share.num_passes * share.batches_per_pass
                yield installed.batches.from_pair(batch)
        self.is_read = True

    def _open(self, arguments: Mapping[str, object], stack: contextlib.ExitStack) -> Iterator[Batch]:
        """Return this rank's batches: those of plain TorchTitan's rank, wherever there is such a rank.

        TorchTitan cannot read all the data on several ranks, nor cut little data among many. The shares
        then take turns at the passes that a single replica would make.
        """
        share = self._share
        if share.num_shares == 1 or (share.num_passes is not None and self._can_cut(arguments)):
            return self._read(for_shard(arguments, share.number, share.num_shares), stack)
        batches = enumerate(self._read(arguments, stack))
        return (each for n, each in batches if n // share.batches_per_pass % share.num_shares == share.number)

    def _can_cut(self, arguments: Mapping[str, object]) -> bool:
        """Return whether the last share, which is the smallest, has data for every rank."""
        num_shares = self._share.num_shares
        try:
            with contextlib.ExitStack() as stack:
                batch = next(self._read(for_shard(arguments, num_shares - 1, num_shares), stack), None)
        except ValueError:  # If the cut is not the cause, the error comes again when the data is read whole.
            batch = None
        return _count(batch).num_ranks == dist.get_world_size()

    def _read(self, arguments: Mapping[str, object], stack: contextlib.ExitStack) -> Iterator[Batch]:
        loader = installed.batches.build_loader(self._inner, arguments)
        if close := getattr(loader, "close", None):
            stack.callback(close)
        return map(installed.batches.to_pair, loader)


class _Count(NamedTuple):
    num_ranks: int
    """The ranks that have a batch."""

    num_tokens: int


def _evened(loader: Iterable[Batch]) -> Iterator[tuple[Batch, int]]:
    """Yield each batch with all ranks' tokens.

    Once this rank's data has ended, it goes on with batches that count for nothing until all ranks' has.
    """
    batches = iter(loader)
    batch = next(batches, None)
    count = _count(batch)
    if not count.num_ranks:
        return
    sample = batch if count.num_ranks == dist.get_world_size() else _any_ranks_batch(batch)
    assert sample is not None
    inputs = dict(sample[0])
    labels = sample[1]
    # Only labels that are tokens can be masked. With any others, all ranks end with the first.
    num_needed = dist.get_world_size() if labels.is_floating_point() else 1
    while count.num_ranks >= num_needed:
        yield batch or (dict(inputs), torch.full_like(labels, IGNORE_INDEX)), count.num_tokens
        batch = next(batches, None)
        count = _count(batch)


def _count(batch: Batch | None) -> _Count:
    own = _Count(0, 0) if batch is None else _Count(1, int((batch[1] != IGNORE_INDEX).sum()))
    if dist.get_world_size() == 1:
        return own
    total = torch.tensor(own, device=utils.device_type)
    dist.all_reduce(total)
    return _Count(*total.tolist())


def _any_ranks_batch(own: Batch | None) -> Batch:
    batches: list[Batch | None] = [None] * dist.get_world_size()
    dist.all_gather_object(batches, own)
    return next(filter(None, batches))
