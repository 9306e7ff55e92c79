"""Finds out whether the ranks parted in the loop itself. Their different collectives are then only the effect."""

from dataclasses import replace

from lightning_nanwatch.liveness.alignment import Difference
from lightning_nanwatch.liveness.calls import GRADIENTS
from lightning_nanwatch.liveness.rank_status import RankStatus
from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks
from lightning_nanwatch.records.progress import Place


def with_parting(incident: Incident, ranks: dict[int, RankStatus], difference: Difference | None) -> Incident:
    """Return the incident for what differs in the loop, or ``incident`` itself if nothing is shown to."""
    found = _evaluation_lengths(incident, ranks) or _left_out_backward(incident, ranks)
    if difference is not None:
        found = found or _left_loop(incident, ranks, difference)
        found = found or _backward_passes(incident, ranks, difference)
        found = found or _evaluates_alone(incident, difference)
    return found or incident


def _latest(rank: RankStatus) -> Place:
    """The last heartbeat of a dead rank may be some steps older than its last collective."""
    return rank.history[-1].place if rank.state == "dead" and rank.history else rank.progress.place


def _evaluation_lengths(incident: Incident, ranks: dict[int, RankStatus]) -> Incident | None:
    """A rank has made a collective in a batch that another rank's evaluation did not have."""
    places = {rank: _latest(each) for rank, each in ranks.items()}
    if len({each.evaluations for each in places.values()}) > 1:
        return None
    number = next(iter(places.values())).evaluations
    entries = (entry for each in ranks.values() for entry in each.history or ())
    synced = [each for each in entries if each.place.is_in_evaluation_batch and each.place.evaluations == number]
    if not synced:
        return None
    last = max(synced, key=lambda each: each.place.evaluation_batches)
    lengths = {rank: max(each.evaluation_length, each.evaluation_batches) for rank, each in places.items()}
    ended = [rank for rank, each in ranks.items() if _has_ended(each, places[rank])]
    short = [rank for rank in ended if lengths[rank] < last.place.evaluation_batches]
    if not short:
        return None
    stage = "test" if any(each.progress.stage == "test" for each in ranks.values()) else "validate"
    limit = f"limit_{'test' if stage == 'test' else 'val'}_batches={min(lengths.values())}"
    counts = {rank: f"{count}{'' if _is_total(places[rank]) else ' or more'}" for rank, count in lengths.items()}
    summary = "A rank ran out of data before the others"
    progress = ranks[short[0]].progress  # It may be in its next epoch by now.
    epoch = progress.epoch - (progress.passes - last.place.passes)
    uneven = replace(incident, kind="uneven_batches", summary=summary, ranks=short)
    uneven = replace(uneven, stage=stage, step=last.step, epoch=epoch, batch_idx=lengths[short[0]])
    return uneven.because(
        "data",
        "the steps make a collective in each batch, and the ranks with fewer batches never join the last ones",
        found=f"Batches in this evaluation: {by_rank(counts)}",
        remedy="sync only at the epoch's end, as self.log does with on_step=False. Or give every rank the same number "
        f"of batches, as Trainer({limit}) does",
    )


def _left_out_backward(incident: Incident, ranks: dict[int, RankStatus]) -> Incident | None:
    """A rank has gone on to its next batch without a backward pass, which the other ranks have made."""
    counts = {rank: each.progress.left_out[0] for rank, each in ranks.items() if each.state != "missing"}
    guilty = [rank for rank, count in counts.items() if count > min(counts.values())]
    if not guilty:
        return None
    source = ranks[guilty[0]].progress.left_out[1] or None
    call = f" at {source}" if source else ""
    return replace(incident, summary="A rank left out a backward pass", ranks=guilty, source=source).with_evidence(
        found=f"Batches with a call of the model{call} and no backward pass: {by_rank(counts)}",
        remedy="each backward pass averages the gradients, so every rank must make as many. Make it even for a NaN "
        "loss, and let NanWatch skip the update on all ranks. Or all-reduce the decision to skip",
    )


def _has_ended(rank: RankStatus, place: Place) -> bool:
    is_past_its_batches = not place.is_in_evaluation_batch and (rank.state == "dead" or rank.is_waiting)
    return place.evaluation_length > 0 or is_past_its_batches


def _is_total(place: Place) -> bool:
    return place.evaluation_length > 0 or not place.is_in_evaluation_batch


def _left_loop(incident: Incident, ranks: dict[int, RankStatus], difference: Difference) -> Incident | None:
    """A rank has come to the code after its own loop, and another has gone on to a further batch.

    A loop that has no ``DataLoader`` does not show its end, and a barrier is then taken for that.
    """
    places = {rank: difference.places.get(rank) or _latest(ranks[rank]) for rank in difference.calls}
    ahead = max(places.values(), key=lambda each: each.position)
    left = []
    for rank, call in difference.calls.items():
        place = places[rank]
        is_barrier = call is not None and call.op == "barrier"
        has_left = is_barrier if place.has_left_loop is None else place.has_left_loop
        is_over = place.passes == ahead.passes or ranks[rank].progress.finished
        if has_left and is_over and place.position < ahead.position:
            left.append(rank)
    if not left:
        return None
    steps = places[left[0]].position // 2
    remedy = (
        "make every rank leave at the same step: give them equally many batches, and all-reduce any decision to stop"
    )
    if places[left[0]].has_left_loop is None:
        remedy += ". If that barrier is inside the loop, make it on every rank"
    found = f"{name_ranks(left)} left the loop after {steps} batches in all, and the other ranks have begun one more"
    uneven = replace(incident, kind="uneven_batches", summary="A rank left its loop before the others", ranks=left)
    call = difference.calls[left[0]]
    source = next(iter(call.places), None) if call is not None else None
    return replace(uneven, source=source).with_evidence(found=found, remedy=remedy)


def _backward_passes(incident: Incident, ranks: dict[int, RankStatus], difference: Difference) -> Incident | None:
    """A rank averages the gradients of a backward pass that the others did not make in that batch."""
    calls = difference.calls
    averaging = [rank for rank, call in calls.items() if call is not None and call.purpose == GRADIENTS]
    if not averaging:
        return None
    position = min(difference.places[rank].position for rank in averaging)
    counts = {}
    for rank in calls:
        made = [each.place.backward_passes for each in ranks[rank].history or () if each.place.position == position]
        has_gone_on = difference.places.get(rank, _latest(ranks[rank])).position > position
        if has_gone_on or rank in averaging:
            counts[rank] = max(made, default=0)
    if len(counts) < len(calls) or len(set(counts.values())) < 2:
        return None
    return replace(incident, summary="The ranks made different numbers of backward passes").with_evidence(
        found=f"Backward passes in one batch: {by_rank(counts)}",
        remedy="each backward pass averages the gradients, so every rank must make as many. Decide together whether "
        "to skip one, or make it with a loss that is multiplied by 0",
    )


def _evaluates_alone(incident: Incident, difference: Difference) -> Incident | None:
    """Some ranks have begun an evaluation, and the others have gone on to a training batch without it."""
    places = difference.places
    if not places:
        return None
    first = max(places.values(), key=lambda each: each.evaluations)
    training = [rank for rank, each in places.items() if each.evaluations < first.evaluations]
    if not training or any(places[rank].position <= first.position for rank in training):
        return None
    evaluating = sorted(places.keys() - set(training))
    return replace(incident, summary="The ranks are in different phases").with_evidence(
        found=f"{name_ranks(evaluating)} began a validation, and {name_ranks(training)} went on training",
        remedy="validate at the same batch on every rank: give them equally many batches, and the same "
        "val_check_interval and check_val_every_n_epoch",
    )
