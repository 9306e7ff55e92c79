"""One collective as a rank made it, and whether two ranks' calls are meant to meet."""

import re
from dataclasses import dataclass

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
_PLACEHOLDER = re.compile(r"zeros|empty|dummy|placeholder", re.IGNORECASE)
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
    label: str = ""  # This tells calls from one line apart, by the module or by the key of a loop.
    is_in_cpp: bool = False  # It stands for however many collectives torch makes before the next call.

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
    def code(self) -> str:
        """The text of the user's line, without a comment and without what is done with the result."""
        return re.sub(r"^(return |[\w., ]+= *)|\s*#.*", "", code_at(*self.lines[0])) if self.lines else ""

    def words(self) -> str:
        if self.purpose is None:
            what = self.op + (f" of {self.size}" if self.size else "") + (f" ({self.label})" if self.label else "")
        else:
            what = self.purpose.subject if self.is_in_cpp else f"{self.op} for {self.purpose.subject}"
        if self.feature is not None and self.feature != self.purpose:
            what += f", which {self.feature.subject} asked for"
        return "\n".join([what, *(f"    {short(*line)}  {code_at(*line)}".rstrip() for line in self.lines)])


def conflict(first: Call, second: Call) -> bool:
    """Whether these calls are plainly not meant for each other."""
    if first == second or (first.is_in_cpp and second.is_in_cpp and first.subject == second.subject):
        return False
    if first.op != second.op or first.is_in_cpp != second.is_in_cpp:
        return True
    if first.size and second.size and first.size != second.size:
        return True
    if first.op in _ROOTED:
        return first.is_routine != second.is_routine
    if first.purpose is not None or second.purpose is not None:
        return first.subject != second.subject
    if first.places[:1] == second.places[:1] or (first.code and first.code == second.code):
        return False
    # A rank with nothing to add often makes the same call with zeros, from a branch of its own.
    nearby = (
        code_at(file, line - back) for call in (first, second) for file, line in call.lines[:1] for back in (0, 1)
    )
    return not any(map(_PLACEHOLDER.search, nearby))


def are_swapped(one_turn: tuple[Call, Call], another_turn: tuple[Call, Call]) -> bool:
    """Whether two ranks have made the same two calls, each in the other order."""
    first, second = ([(call.places, call.label) for call in turn] for turn in (one_turn, another_turn))
    is_plain = all(call.purpose is None and call.op not in _ROOTED for call in one_turn)
    return is_plain and first[0] != first[1] and first == second[::-1]
