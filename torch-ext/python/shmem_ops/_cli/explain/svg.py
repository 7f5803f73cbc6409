"""An explanation's timeline as a picture: a row for each lane that has work."""

import math
from collections.abc import Iterator
from html import escape

from shmem_ops._cli.explain.text import Section, count, duration

_WIDTH_PX, _LEFT_PX, _RIGHT_PX, _TOP_PX = 960, 96, 24, 96
_PLOT_PX = _WIDTH_PX - _LEFT_PX - _RIGHT_PX
_INK, _FAINT, _RULE = "#1f2328", "#59636e", "#d8dee4"
# They stay distinct to colour-blind readers.
_COLOURS = {"matmul": "#0072b2", "put": "#e69f00", "copy": "#56b4e9", "reduce": "#009e73"}
# Steps that are narrower and closer than this are drawn as one.
_FINEST_PX = 3.0


def draw(explanation: Section) -> str:
    schedule, times = explanation["schedule"], explanation["performance"]
    if None in (times["matmul_us"], times["comm_us"], times["fused_us"]):
        raise ValueError("the plan deadlocks, so it has no timeline. Leave out --svg to see where")
    serial_us = times["matmul_us"] + times["comm_us"]
    end_us = max(serial_us, times["fused_us"])
    rows: dict[str, list[Section]] = {lane["name"]: [] for lane in schedule["lanes"]}
    for step in schedule["timeline"]:
        rows.setdefault(step["lane"], []).append(step)
    rows = {name: steps for name, steps in rows.items() if steps}
    row_px = 26 if len(rows) < 12 else 11

    parts, y = list(_heading(explanation)), float(_TOP_PX)
    if times["matmul_us"]:
        halves = [("put", 0, times["comm_us"]), ("matmul", times["comm_us"], serial_us)]
        if not explanation["interface"]["operator"].endswith("matmul"):
            halves = [("matmul", 0, times["matmul_us"]), ("put", times["matmul_us"], serial_us)]
        steps = [{"kind": kind, "start_us": start, "end_us": end} for kind, start, end in halves]
        parts += _row("unfused", steps, y, 20, end_us)
        y += 32
    for name, steps in rows.items():
        y += 6 * (name.endswith((" 0", "network")) and y > _TOP_PX + 32)
        parts += _row(name, steps, y, row_px, end_us)
        y += row_px
    x = _x(times["fused_us"], end_us)
    parts.append(
        f'<path d="M{x:.1f} {_TOP_PX - 4}V{y + 4}" stroke="{_INK}" stroke-dasharray="4 3"/>'
    )
    parts.append(_text(x, _TOP_PX - 8, f"done at {duration(times['fused_us'])}", anchor="end"))
    height = y + 36
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH_PX}" height="{height:.0f}" '
            f'viewBox="0 0 {_WIDTH_PX} {height:.0f}" font-family="Helvetica, Arial, sans-serif">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *_axis(y + 6, end_us),
            *parts,
            "</svg>\n",
        ]
    )


def _heading(explanation: Section) -> Iterator[str]:
    interface, topology, schedule, times = (
        explanation[name] for name in ("interface", "topology", "schedule", "performance")
    )
    where = f"rank {schedule['rank']} of {topology['ranks']} on {topology['target'].upper()}"
    if len(topology["hosts"]) > 1:
        where += f", {count(len(topology['hosts']), 'host')}"
    yield _text(16, 26, f"{interface['operator']}, {where}: modelled, not measured", size=16)
    facts = [f"{name} {tensor}" for name, tensor in list(interface["inputs"].items())[:2]]
    if times["overlap"] is not None:
        facts += [f"speed-up {times['speedup']:.2f}x", f"overlap {times['overlap']:.2f}"]
    yield _text(16, 46, ", ".join(facts), colour=_FAINT)
    kinds = {step["kind"] for step in schedule["timeline"]}
    kinds |= {"matmul", "put"} if times["matmul_us"] else set()
    for index, kind in enumerate(kind for kind in _COLOURS if kind in kinds):
        x = _LEFT_PX + 84 * index
        yield f'<rect x="{x}" y="62" width="11" height="11" fill="{_COLOURS[kind]}"/>'
        yield _text(x + 16, 72, kind)


def _row(name: str, steps: list[Section], y: float, row_px: int, end_us: float) -> Iterator[str]:
    yield _text(_LEFT_PX - 8, y + row_px / 2 + 3, name, size=min(row_px - 1, 12), anchor="end")
    bars: list[tuple[str, float, float]] = []
    for step in steps:
        left, right = _x(step["start_us"], end_us), _x(step["end_us"], end_us)
        kind, start, end = bars[-1] if bars else ("", 0.0, 0.0)
        if (
            kind == step["kind"]
            and left - end < 0.5
            and min(end - start, right - left) < _FINEST_PX
        ):
            bars[-1] = (kind, start, right)
        else:
            bars.append((step["kind"], left, right))
    for kind, left, right in bars:
        # The gap shows where one step ends and the next starts.
        width = right - left - 0.6 * (right - left >= _FINEST_PX)
        yield (
            f'<rect x="{left:.1f}" y="{y:.0f}" width="{max(width, 0.3):.1f}" '
            f'height="{row_px - 2}" fill="{_COLOURS[kind]}"/>'
        )


def _axis(y: float, end_us: float) -> Iterator[str]:
    decade = 10.0 ** math.floor(math.log10(end_us / 10))
    tick_us = next(decade * by for by in (1, 2, 5, 10) if end_us / (decade * by) <= 10)
    unit, unit_us = ("µs", 1.0) if end_us < 1e4 else ("ms", 1e3)
    for index in range(int(end_us / tick_us) + 1):
        x = _x(index * tick_us, end_us)
        yield f'<path d="M{x:.1f} {_TOP_PX - 4}V{y}" stroke="{_RULE}"/>'
        label = f"{index * tick_us / unit_us:g} {unit if index == 0 else ''}"
        yield _text(x, y + 16, label.strip(), colour=_FAINT, anchor="middle")


def _x(time_us: float, end_us: float) -> float:
    return _LEFT_PX + _PLOT_PX * time_us / end_us


def _text(
    x: float, y: float, text: str, size: int = 12, colour: str = _INK, anchor: str = "start"
) -> str:
    style = f'font-size="{size}" fill="{colour}" text-anchor="{anchor}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
