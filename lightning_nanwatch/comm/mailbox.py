"""Comparisons between ranks that make no rank wait.

Lightning does not hold the ranks together at the end of an epoch or of an evaluation, and they may not even be in the
same epoch. So each rank posts what it saw to the store and goes on. Rank 0 collects the posts on its heartbeat thread,
and judges a round once every rank has posted to it. A round that stays incomplete is judged with the ranks that it has.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lightning_nanwatch.comm.channel import Channel
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.progress import Progress

#: A judge gets each rank's value and its progress at the time. It may run on any thread, so it must not use the device.
Judge = Callable[[dict[int, Any], dict[int, Progress]], None]

_MOST_OPEN = 4  # If a rank has posted to more incomplete rounds than this, its oldest is judged as it is.


@dataclass(frozen=True)
class _Post:
    topic: str
    round: Hashable
    rank: int
    progress: Progress
    seen: list[object]  # This holds the rank's one value, or nothing if computing it raised.


class Mailbox:
    def __init__(self, channel: Channel, progress: Progress, errors: InternalErrors) -> None:
        self._channel = channel
        self._progress = progress
        self._errors = errors
        self._judges: dict[str, Judge] = {}
        self._sent: Counter[str] = Counter()
        self._open: dict[str, dict[Hashable, dict[int, _Post]]] = {}
        self._collected = 0
        self._awaits_replies = False
        self._lock = threading.RLock()

    def subscribe(self, topic: str, judge: Judge) -> None:
        self._judges[topic] = judge

    def unsubscribe_all(self) -> None:
        """Let go of the judges, which may hold the user's model. Later posts are dropped."""
        with self._lock:
            self._judges = {}

    def post(self, topic: str, look: Callable[[], object], round: Hashable = None) -> None:
        """Send what ``look`` returns for comparison within its ``round``, which defaults to the count of posts."""
        seen = []
        with self._errors.tolerated(f"examine {topic}"):
            seen.append(look())
        self._sent[topic] += 1
        channel = self._channel
        round = self._sent[topic] if round is None else round
        post = _Post(topic, round, channel.rank, replace(self._progress), seen)
        if channel.rank == 0:
            self._awaits_replies = True
            return self._add_to_round(post)
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            channel.put(f"mail/{channel.store.add('mail', 1)}", post)
            if not channel.store.check(["mail closed"]):
                return
        self._judge({post.rank: post})  # Rank 0 has finished or gone, so this rank judges its own post.

    def collect(self, channel: Channel | None = None) -> None:
        """On rank 0, read the new posts. A caller on another thread must pass its own ``channel``."""
        channel = channel or self._channel
        if channel.rank or channel.world_size == 1:
            return
        with self._lock, suppress(RuntimeError):
            if not channel.store.check([f"mail/{self._collected + 1}"]):
                return  # Reading the count would add to a store in a file.
            keys = [f"mail/{number + 1}" for number in range(self._collected, channel.store.add("mail", 0))]
            for key, post in zip(keys, channel.peek_all(keys), strict=True):
                if post is None:  # The post has its number but has not been written yet.
                    break
                self._collected += 1
                self._add_to_round(post)
                channel.delete(key)

    def collect_replies(self) -> None:
        """Collect now if rank 0 has posted since the last call. Call this when the ranks have just synchronised."""
        if self._awaits_replies:
            self._awaits_replies = False
            self.collect()

    def close(self, store_is_there: bool) -> None:
        """On rank 0, judge all that has been posted."""
        if self._channel.rank == 0 and store_is_there:
            with suppress(RuntimeError):
                self._channel.store.add("mail closed", 1)
            self.collect()
        with self._lock:
            for rounds in self._open.values():
                while rounds:
                    self._judge(rounds.pop(next(iter(rounds))))

    def _add_to_round(self, post: _Post) -> None:
        with self._lock:
            rounds = self._open.setdefault(post.topic, {})
            rounds.setdefault(post.round, {})[post.rank] = post
            if len(rounds[post.round]) == self._channel.world_size:
                self._judge(rounds.pop(post.round))
            elif len(own := [key for key, posts in rounds.items() if post.rank in posts]) > _MOST_OPEN:
                self._judge(rounds.pop(own[0]))

    def _judge(self, by_rank: dict[int, _Post]) -> None:
        if posts := [post for _, post in sorted(by_rank.items()) if post.seen and post.topic in self._judges]:
            with self._errors.tolerated(f"judge {posts[0].topic}"):
                seen = {p.rank: p.seen[0] for p in posts}
                places = {p.rank: p.progress for p in posts}
                self._judges[posts[0].topic](seen, places)
