"""A bar chart of medians and ranges, as SVG."""

import html
import statistics
from collections.abc import Mapping, Sequence

WIDTH, LABELS, BARS, LINE = 720, 160, 490, 26
OURS, THEIRS, INK = "#1565c0", "#b0b7bf", "#1c2128"


def bars(groups: Mapping[str, Mapping[str, Sequence[float]]], unit: str) -> str:
    """Each group has a scale of its own, and its first bar is ours."""
    shapes, y = [], 0

    def text(x: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" {style}>{html.escape(words)}</text>')

    for title, series in groups.items():
        y += LINE
        text(12, f"{title}: {unit}", 'font-weight="bold"')
        scale = BARS / max(map(max, series.values()))
        for at, (name, values) in enumerate(series.items()):
            y += LINE
            low, middle, high = min(values), statistics.median(values), max(values)
            size = f'width="{middle * scale:.0f}" height="18" fill="{THEIRS if at else OURS}"'
            shapes.append(f'<rect x="{LABELS}" y="{y - 14}" {size}/>')
            line = f"M{LABELS + low * scale:.0f} {y - 5}H{LABELS + high * scale:.0f}"
            shapes.append(f'<path d="{line}" stroke="{INK}"/>')
            text(LABELS - 8, name, 'text-anchor="end"')
            text(LABELS + high * scale + 8, f"{middle:.1f}")
        y += LINE // 2
    font = f'font-family="sans-serif" font-size="14" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 4}" {font}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
