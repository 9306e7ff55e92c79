"""Test the links among the doctor's ranks: copies pair by pair, and then collectives, since either can break alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, permutations, zip_longest

from lightning_nanwatch.comm.launcher import Job, Outcome, to_blame
from lightning_nanwatch.comm.process_set import ProcessSet
from lightning_nanwatch.doctor import jobs
from lightning_nanwatch.doctor.results import HardwareFault
from lightning_nanwatch.doctor.verdicts import judge_links
from lightning_nanwatch.records.incident import name_ranks

Pair = tuple[int, int]

_MOST_FOR_PAIRS = 16  # With more ranks than this, a failed collective is not retried pair by pair.


def rounds(ranks: Sequence[int]) -> Iterator[list[Pair]]:
    """Schedule every pair once, with no rank twice in a round.

    >>> list(rounds([0, 1, 2]))
    [[(1, 2)], [(0, 2)], [(0, 1)]]
    """
    count = len(ranks) - 1 + len(ranks) % 2
    for turn in range(count):
        places = [((turn + k) % count, (turn - k) % count if k else count) for k in range((count + 1) // 2)]
        yield [(ranks[min(each)], ranks[max(each)]) for each in places if max(each) < len(ranks)]


def _judge(outcomes: dict[int, Outcome], members: Sequence[int]) -> list[HardwareFault]:
    own = {rank: outcomes[rank] for rank in members}
    findings = judge_links([each for outcome in own.values() for each in outcome.results])
    if blamed := to_blame(own):
        first = own[blamed[0]]
        ranks = sorted(members) if first.failure == "hang" else blamed
        pairs = list(permutations(members, 2)) if len(members) == 2 else []
        evidence = f"{first.step} among {name_ranks(members)}: {first.detail}"
        findings.append(HardwareFault("link_fault", str(first.failure), ranks, first.step, evidence, pairs))
    return findings


class LinkSurvey:
    """Tests the links among the ``assigned`` ranks."""

    def __init__(self, processes: ProcessSet, assigned: dict[int, jobs.RankDevice], limit: float) -> None:
        self._processes = processes
        self._assigned = assigned
        self._limit = limit
        self.members = sorted(assigned)
        self.copied: list[Pair] = []

    def _run(self, groups: Sequence[Sequence[int]], work: Mapping[int, Job]) -> list[HardwareFault]:
        outcomes = self._processes.run(work, self._limit)
        return [finding for group in groups for finding in _judge(outcomes, group)]

    def _in_groups(self, groups: Sequence[Sequence[int]], job: Callable, **options: object) -> list[HardwareFault]:
        work: dict[int, Job] = {}
        for group in groups:
            rendezvous = self._processes.rendezvous(group, self._limit)
            work |= {rank: partial(job, self._assigned[rank], rendezvous, **options) for rank in group}
        return self._run(groups, work)

    def copies(self) -> list[HardwareFault]:
        """Test copies between every two ranks of a node. A small number of CPU ranks is also tested across nodes."""
        assigned = self._assigned
        cpu = assigned[self.members[0]].device == "cpu"
        nodes: dict[object, list[int]] = {}
        for rank, place in assigned.items():
            node = None if cpu and len(assigned) <= _MOST_FOR_PAIRS else (place.node, place.visible)
            nodes.setdefault(node, []).append(rank)
        findings = []
        for turn in zip_longest(*(rounds(sorted(ranks)) for ranks in nodes.values()), fillvalue=()):
            pairs = list(chain(*turn))
            both_ways = [*pairs, *((b, a) for a, b in pairs)]
            self.copied += both_ways
            if cpu:
                findings += self._in_groups(pairs, jobs.try_cpu_copies)
            else:
                work = {a: partial(jobs.try_gpu_copies, assigned[a], assigned[b]) for a, b in both_ways}
                findings += self._run(pairs, work)
        return findings

    def collectives(self, seconds: float = 0, peer_to_peer: bool = True) -> list[HardwareFault]:
        return self._in_groups([self.members], jobs.try_collectives, seconds=seconds, peer_to_peer=peer_to_peer)

    def narrow(self, findings: list[HardwareFault]) -> list[HardwareFault]:
        """Where all ranks failed together, look for the pairs that fail by themselves."""
        vague = [each for each in findings if each.ranks == self.members]
        if not vague or not 2 < len(self.members) <= _MOST_FOR_PAIRS:
            return findings
        bad = []
        for pairs in rounds(self.members):
            found = self._in_groups(pairs, jobs.try_collectives)
            bad += [pair for pair in pairs if any(set(each.ranks) <= set(pair) for each in found)]
        bad.sort()
        if not bad:
            return findings
        ranks = sorted(set.intersection(*map(set, bad)) or set.union(*map(set, bad)))
        note = f"; tried two at a time, these failed: {', '.join(f'{a} with {b}' for a, b in bad)}"
        pairs = sorted([*bad, *((b, a) for a, b in bad)])
        return [
            replace(each, ranks=ranks, pairs=pairs, evidence=each.evidence + note) if each in vague else each
            for each in findings
        ]
