"""join() for PyTorch, after which the ranks that stopped early catch up with the last."""

from collections import Counter
from typing import NamedTuple

import torch

from roundel import _core, _session
from roundel._join import join_within, sets_within
from roundel._objects import allgather_object, broadcast_object
from roundel._process_sets import ProcessSet, global_process_set, group_rank_in, id_of, members_of
from roundel.torch import _gpu
from roundel.torch._companions import Companions
from roundel.torch._training import naming
from roundel.torch._training.buffers import buffers
from roundel.torch._training.reducer import Reducer
from roundel.torch._training.replica import Replica


def join(device: int = -1, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has run out of data, and take part in their collectives meanwhile.

    Use it when the ranks have different numbers of batches. A rank that has joined contributes a
    gradient of zero, and the average still divides by the number of all ranks. On return, ranks
    that missed steps have the weights, optimizer state, schedulers and `GradScaler` state of the
    rank that joined last.

    ```python
    for batch in loader:  # of any length on each rank
        train_step(batch)
    last = hvd.join()
    ```

    Args:
        device: Ignored. It is accepted for compatibility with Horovod.
        process_set: The ranks that must all join.

    Returns:
        The rank that joined last.
    """
    if torch.cuda.is_initialized():
        _gpu.device()  # fix the GPU now: the thread that sends zeros cannot see which is current
    replicas = [one for inner in sets_within(process_set) for one in Replica.all_in(inner)]
    reducers = [replica.reducer for replica in replicas if replica.reducer is not None]
    for stage in Reducer.send_before_join, Reducer.finish_before_join:
        for reducer in reducers:
            stage(reducer)
    joined = join_within(process_set)
    for reducer in reducers:
        reducer.finish_after_join()
    # By id, so that sets which overlap do not wait for each other in a circle.
    for one_set, last in sorted(joined, key=lambda pair: id_of(pair[0])):
        _catch_up(one_set, last)
        if id_of(one_set) == 0:
            buffers().copy_from(last)
    return joined[0][1]


class _Card(NamedTuple):
    """The description of one optimizer, by which the ranks match theirs after join()."""

    name: str  # empty until its first use
    looks: tuple[object, ...]  # its class, parameters and session
    first_sync: int = 0
    syncs: int = 0

    @staticmethod
    def of(replica: Replica) -> "_Card":
        parameters = replica.parameters
        looks = (
            type(parameters.optimizer()).__name__,
            parameters.first_looks,
            parameters.names.session,
        )
        if not parameters.is_named():
            return _Card("", looks)
        return _Card(parameters.name(), looks, parameters.first_sync, parameters.syncs())


def _catch_up(process_set: ProcessSet, last: int) -> None:
    """Copy the state of each optimizer of rank `last` to the members that missed its steps."""
    members, own = members_of(process_set), Replica.all_in(process_set)
    # An optimizer that was kept across shutdown() still counts with its own session's names.
    all_names = {_session.current.names, *(replica.parameters.names for replica in own)}
    used: Counter[str] = sum((names.reductions for names in all_names), Counter())
    report = [_Card.of(replica) for replica in own], used
    decks, seen = zip(*allgather_object(report, "join", process_set), strict=True)
    unclaimed = [dict(enumerate(deck)) for deck in decks]
    for card in decks[members.index(last)]:
        if not card.name:
            continue
        for names in all_names:
            naming.reserve(names, card.name)
        places = [_claim(card, *each) for each in zip(unclaimed, seen, members, strict=True)]
        syncs = {
            rank: deck[place].syncs
            for rank, deck, place in zip(members, decks, places, strict=True)
            if place is not None
        }
        if len(set(syncs.values())) == 1:
            continue
        # A rank can be ahead of the last to join only by the one sync in which it sent its leftover
        # gradients.
        root = max(syncs, key=lambda rank: (syncs[rank], rank == last))
        place = places[group_rank_in(process_set)]
        if place is not None:
            own[place].parameters.adopt_name(card.name, card.first_sync, syncs[root])
            _copy_training_state(own[place], root)
        if None in places:  # ranks that lack this optimizer wait in join() during the copy
            _core.join(id_of(process_set)).wait()


def _claim(source: _Card, cards: dict[int, _Card], seen: Counter[str], rank: int) -> int | None:
    """Remove the card that matches `source` from one rank's cards, and return its index."""
    place = _find(source, cards, seen[source.name] > source.first_sync, rank)
    if place is not None:
        del cards[place]
    return place


def _find(source: _Card, cards: dict[int, _Card], has_used_it: bool, rank: int) -> int | None:
    def places_named(name: str) -> list[int]:
        return [at for at, card in cards.items() if card[:2] == (name, source.looks)]

    # If this rank has used the optimizer and no longer has it, the other ranks just have not freed
    # theirs yet. It must then not be matched with an unused one.
    named, unused = places_named(source.name), [] if has_used_it else places_named("")
    for place in named:
        if cards[place].first_sync == source.first_sync:
            return place
    if len(unused) > 1:
        raise _core.CollectiveError(
            f"rank {rank} called join() before it used {len(unused)} optimizers with the same "
            "parameter names and shapes, so Roundel cannot match them with those of the other "
            "ranks. Give their parameters different names, or pass root_rank= to "
            "DistributedOptimizer"
        )
    return next(iter(unused + named), None)


def _copy_training_state(replica: Replica, root: int) -> None:
    parameters, process_set = replica.parameters, replica.parameters.options.process_set
    parameters.refresh()
    companions = Companions(parameters.optimizer())
    own = replica.steps, companions.progress()
    replica.steps, progress = broadcast_object(own, root, "join", process_set)
    if _core.placement().rank != root:
        companions.advance_to(progress)
    replica.copy_from(root)  # after the schedulers, which write the learning rates
    if replica.reducer is not None:
        replica.reducer.copy_from(root)
