"""One collective as a rank made it, and whether two ranks' calls are meant to meet."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_nanwatch.records.purpose import Purpose
from lightning_nanwatch.records.user_code import code_at, short

# Each rank may make these from a line of its own.
_ROOTED = (
    "barrier",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "gather_object",
    "scatter_object_list",
    "broadcast_object_list",
)
GRADIENTS = Purpose("the averaging of the gradients", is_routine=True)
BUFFERS = Purpose(
    "DDP's broadcast of the buffers",
    "a forward call through DDP's wrapper broadcasts the buffers. On one rank alone, call the module itself, as in "
    "self(x). If ranks make different numbers of forward calls, pass broadcast_buffers=False to DDP",
    is_routine=True,
)


@dataclass(frozen=True)
class Call:
    op: str
    size: str = ""  # This is the dtype and the number of values, or nothing if that is not known.
    purpose: Purpose | None = None
    feature: Purpose | None = None  # This is the feature of the loop that asked for it.
    lines: tuple[tuple[str, int], ...] = ()  # These are the user's, innermost first.
    label: str = ""  # This tells calls from one line apart by their module.
    is_in_cpp: bool = False  # It stands for however many collectives torch makes before the next call.
    #: These are hashes of the strings that the user's variables held, which tell the turns of a loop apart.
    strings: dict[str, int] = field(default_factory=dict, compare=False)
    variables: tuple[str, ...] = field(default=(), compare=False)  # The user's code has these names for the tensor.

    @property
    def is_routine(self) -> bool:
        return self.purpose is not None and self.purpose.is_routine and not self.lines

    @property
    def subject(self) -> str | None:
        return self.purpose.subject if self.purpose is not None else None

    @property
    def places(self) -> tuple[str, ...]:
        return tuple(short(*line) for line in self.lines)

    @property
    def is_plain(self) -> bool:
        """Whether the user's own code mixes the values of all ranks with it."""
        return self.purpose is None and self.op not in _ROOTED

    def words(self) -> str:
        if self.purpose is None:
            what = f"{self.op} of {self.size}" if self.size else self.op
            what += f" ({self.label})" if self.label else ""
        else:
            what = self.purpose.subject if self.is_in_cpp else f"{self.op} for {self.purpose.subject}"
        if self.feature is not None and self.feature != self.purpose:
            what += f", which {self.feature.subject} asked for"
        return "\n".join([what, *(f"    {short(*line)}  {code_at(*line)}".rstrip() for line in self.lines)])


def conflict(first: Call, second: Call) -> bool:
    """Whether these calls are plainly not meant for each other."""
    are_in_cpp = first.is_in_cpp and second.is_in_cpp
    if first == second or (are_in_cpp and first.subject == second.subject):
        return False
    if first.op != second.op or first.is_in_cpp != second.is_in_cpp:
        return True
    if first.size and second.size and first.size != second.size:
        return True
    if first.op in _ROOTED:
        return first.is_routine != second.is_routine
    # Like calls may come from different lines, as when a rank with nothing to add sends zeros.
    return first.subject != second.subject


def swapped(one_turn: tuple[Call, Call], another_turn: tuple[Call, Call]) -> str | None:
    """If two ranks have made the same two calls, each in the other order, say what tells those calls apart."""
    if not all(call.is_plain for call in one_turn):
        return None

    def is_swapped(mark: Callable[[Call], object]) -> bool:
        first = [mark(call) for call in one_turn]
        second = [mark(call) for call in another_turn]
        return first[0] != first[1] and first == second[::-1]

    if is_swapped(lambda call: (call.places, call.label)) or is_swapped(lambda call: call.variables):
        return "these calls"
    if len({call.places for call in (*one_turn, *another_turn)}) == 1:
        for name in one_turn[0].strings:
            if is_swapped(lambda call: call.strings.get(name)):  # noqa: B023
                return f"calls for different values of `{name}`"
    return None
