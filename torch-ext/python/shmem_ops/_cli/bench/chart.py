"""The benchmark's rows as an SVG bar chart, with a panel for each operator and type."""

import itertools
from typing import Any
from xml.etree import ElementTree

from shmem_ops._cli.bench.figures import Row
from shmem_ops._cli.bench.table import label

# Each contender's legend and colour.
_CONTENDERS = {
    "fused": ("shmem-ops", "#d55e00"),
    "matmul": ("torch.matmul alone", "#b0b0b0"),
    "bf16": ("shmem-ops, bfloat16", "#e69f00"),
    "vendor": ("torch_npu, fused", "#cc79a7"),
    "deepspeed": ("DeepSpeed + torch", "#009e73"),
    "mpich": ("MPICH + torch", "#56b4e9"),
    "serial": ("{backend} + torch", "#0072b2"),
}
_PANELS_ACROSS = 3
# In pixels.
_MARGIN, _HEADER, _TITLE, _GAP = 16, 84, 26, 9
_LABEL, _LONGEST_BAR, _PANEL, _BAR, _LEGEND = 112, 150, 320, 11, 160


def draw(rows: list[Row], backend: str, caption: str) -> str:
    groups = itertools.groupby(rows, lambda row: f"{row['operator']}, {row['dtype']}")
    panels = [(title, list(group)) for title, group in groups]
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    svg.attrib |= {"font-family": "Helvetica, Arial, sans-serif", "font-size": "11"}
    _add(svg, "rect", width="100%", height="100%", fill="white")
    headline = "Time per call, as a multiple of shmem-ops' (shorter is better)"
    _add(svg, "text", headline, x=_MARGIN, y=26, font_size=15, font_weight="bold")
    _add(svg, "text", f"{caption}. Each size has a scale of its own.", x=_MARGIN, y=44, fill="#555")
    raced = _raced(rows)
    for index, name in enumerate(raced):
        (legend, colour), x = _CONTENDERS[name], _MARGIN + index * _LEGEND
        _add(svg, "rect", x=x, y=56, width=_BAR, height=_BAR, fill=colour)
        _add(svg, "text", legend.format(backend=backend), x=x + _BAR + 5, y=66, font_size=12)

    top = _HEADER
    for first in range(0, len(panels), _PANELS_ACROSS):
        band = panels[first : first + _PANELS_ACROSS]
        # One height for the whole band, so that its shapes line up.
        slot = max(len(_raced(group)) for _, group in band) * _BAR + _GAP
        for index, (title, group) in enumerate(band):
            panel = _add(svg, "g", transform=f"translate({_MARGIN + index * _PANEL} {top})")
            _add(panel, "text", title, y=14, font_size=13, font_weight="bold")
            for place, row in enumerate(group):
                _bars(panel, row, _TITLE + place * slot)
        top += _TITLE + max(len(group) for _, group in band) * slot + _GAP
    width = 2 * _MARGIN + max(_PANELS_ACROSS * _PANEL, len(raced) * _LEGEND)
    svg.attrib |= {"width": str(width), "height": str(top), "viewBox": f"0 0 {width} {top}"}
    ElementTree.indent(svg, "")
    return ElementTree.tostring(svg, "unicode") + "\n"


def _raced(rows: list[Row]) -> list[str]:
    return [name for name in _CONTENDERS if any(f"{name}_us" in row for row in rows)]


def _bars(panel: ElementTree.Element, row: Row, top: int) -> None:
    """One shape's bars, on a scale of their own."""
    multiples = {name: _multiple(row, name) for name in _raced([row])}
    _add(panel, "text", label(row), x=_LABEL - 6, y=top + _BAR - 2, text_anchor="end")
    time_us = row["fused_us"]
    own = f"{time_us:.0f} µs" if time_us < 1000 else f"{time_us / 1000:.1f} ms"
    own += "" if row["fused"] else ", serial"
    for index, (name, multiple) in enumerate(multiples.items()):
        y, width = top + index * _BAR, round(_LONGEST_BAR * multiple / max(multiples.values()), 1)
        _add(panel, "rect", x=_LABEL, y=y, width=width, height=_BAR - 1, fill=_CONTENDERS[name][1])
        note = own if name == "fused" else f"{multiple:.2f}x"
        _add(panel, "text", note, x=round(_LABEL + width + 4), y=y + _BAR - 2, font_size=10)


def _multiple(row: Row, name: str) -> float:
    """The contender's time over the fused one, as a paired ratio."""
    if name == "fused":
        return 1.0
    if f"over_{name}" in row:
        return 1 / float(row[f"over_{name}"])
    return float(row["speedup" if name == "serial" else f"speedup_{name}"])


def _add(
    parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: Any
) -> ElementTree.Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text
    return element
