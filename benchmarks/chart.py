"""Draws the ratios in docs/benchmarks.md that have goals: `python -m benchmarks.chart`."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")

_HEADER = "| Measure | nvstore | Baseline | Ratio | Floor | Goal |"
_LABEL_WIDTH, _GOAL_WIDTH, _WIDTH, _ROW_HEIGHT = 330, 280, 760, 26
_MOST_GOALS = 1.3
_MET, _ABOVE_FLOOR, _SHORT = "#2e8b57", "#4682b4", "#cd5c5c"


@dataclass(frozen=True)
class Target:
    measure: str
    ratio: float
    floor: float
    goal: float


def targets(page: str) -> list[Target]:
    """Return the rows of every table that has floors and goals."""
    found = []
    for table in page.split("\n\n"):
        if table.startswith(_HEADER):
            for row in table.splitlines()[2:]:
                measure, _, _, *numbers = (cell.strip() for cell in row.strip("|").split("|"))
                if all(numbers):
                    found.append(Target(measure.replace("`", ""), *map(float, numbers)))
    return found


def draw(rows: list[Target]) -> str:
    """Each bar is scaled to its own goal, so that all the goals fall on one line."""
    height, goal_x = (len(rows) + 2) * _ROW_HEIGHT, _LABEL_WIDTH + _GOAL_WIDTH
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{_LABEL_WIDTH}" y="18">Ratio to the baseline. A tick is the floor.</text>',
        f'<text x="{goal_x}" y="18" text-anchor="middle">goal</text>',
    ]
    for number, row in enumerate(rows, 1):
        parts += _bar(row, number * _ROW_HEIGHT + 6)
    parts.append(f'<path d="M{goal_x} 24V{height - 14}" stroke="black" stroke-dasharray="3"/>')
    return "\n".join([*parts, "</svg>", ""])


def _bar(row: Target, top: int) -> list[str]:
    length = round(min(row.ratio / row.goal, _MOST_GOALS) * _GOAL_WIDTH)
    floor_x = _LABEL_WIDTH + round(row.floor / row.goal * _GOAL_WIDTH)
    colour = _MET if row.ratio >= row.goal else _ABOVE_FLOOR if row.ratio >= row.floor else _SHORT
    label = escape(row.measure)
    return [
        f'<text x="{_LABEL_WIDTH - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
        f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{length}" height="18" fill="{colour}"/>',
        f'<path d="M{floor_x} {top - 2}v22" stroke="black" stroke-width="2"/>',
        f'<text x="{_LABEL_WIDTH + 6}" y="{top + 14}" fill="white">{row.ratio:.2f}</text>',
    ]


if __name__ == "__main__":
    CHART.write_text(draw(targets(PAGE.read_text())))
