"""What all figures share: their frame, the step axis and the marks of incidents.

Nothing here uses pyplot or changes matplotlib's settings, since a training process may be drawing too.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator

INK = "#1e232d"
_FRAME = "#aab1bc"
MARKS = {"error": "#c62828", "warning": "#e07b00", "onset": "#6d4c9f"}
#: The user's names are drawn as they are, and not as formulas.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "color": INK}


@dataclass(frozen=True)
class StepAxis:
    first: int
    last: int
    marks: Sequence[tuple[int, str]] = ()  # Each is a step, with a severity or "onset".

    @property
    def limits(self) -> tuple[float, float]:
        margin = max(0.5, (self.last - self.first) / 200)
        return self.first - margin, self.last + margin


class Frame(NamedTuple):
    """A figure's width and margins in inches, and the size of its text in points."""

    width: float
    left: float
    right: float
    top: float
    bottom: float
    text: float
    ticks: int


PAGE = Frame(10.4, left=2.0, right=0.2, top=0.08, bottom=0.3, text=9, ticks=10)
#: TensorBoard shows a picture about 330 pixels wide, whatever its resolution.
CARD = Frame(3.75, left=0.5, right=0.12, top=0.48, bottom=0.62, text=9, ticks=4)
_CARD_DPI = 240


def new_axes(frame: Frame, height: float, axis: StepAxis) -> Axes:
    """Make a figure whose plot is ``height`` inches high."""
    whole = frame.top + height + frame.bottom
    figure = Figure((frame.width, whole), facecolor="white")
    figure.set_layout_engine("none")
    right = max(frame.right, len(f"{axis.limits[1]:,.0f}") * frame.text / 220)  # Half of the last label may overhang.
    width = frame.width - frame.left - right
    axes = figure.add_axes((frame.left / frame.width, frame.bottom / whole, width / frame.width, height / whole))
    axes.set_facecolor("white")
    axes.grid(False)
    axes.set_xlim(*axis.limits)
    axes.xaxis.set_major_locator(MaxNLocator(frame.ticks, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    axes.tick_params(labelsize=frame.text, colors=_FRAME, labelcolor=INK, length=3)
    for spine in axes.spines.values():
        spine.set_color(_FRAME)
    for kind, colour in MARKS.items():
        if steps := sorted({step for step, each in axis.marks if each == kind}):
            style: Any = "dotted" if kind == "onset" else "dashed"
            axes.vlines(steps, 0, 1, colour, style, transform=axes.get_xaxis_transform(), linewidth=1.1, zorder=3)
    return axes


def shortened(name: str, most: int) -> str:
    """
    >>> shortened("encoder.layers.11.mlp", 12)
    '…yers.11.mlp'
    """
    name = " ".join(name.split())
    return name if len(name) <= most else f"…{name[1 - most :]}"


def png(axes: Axes) -> bytes:
    figure: Any = axes.figure
    for text in figure.findobj(Text):  # The user's settings may ask for LaTeX, or for a font that is missing.
        text.set(usetex=False, fontfamily="DejaVu Sans")
    figure.set_dpi(_CARD_DPI)
    buffer = io.BytesIO()
    FigureCanvasAgg(figure).print_png(buffer, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()
