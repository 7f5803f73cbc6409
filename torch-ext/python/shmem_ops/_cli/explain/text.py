"""An explanation as text."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

Section = dict[str, Any]

_WIDTH = 98
_PROOF = (
    "no wait lasts for ever, no two steps race, nothing is read before it is written, each "
    "element of a result is produced once, and every region is in bounds"
)


def write(explanation: Section) -> str:
    writers = {
        "performance": _performance,
        "correctness": _correctness,
        "interface": _interface,
        "semantics": lambda section: section["description"].splitlines(),
        "topology": _topology,
        "memory": _memory,
        "schedule": _schedule,
    }
    return "\n\n".join(
        f"{name.capitalize()}\n" + textwrap.indent("\n".join(lines(explanation[name])), "  ")
        for name, lines in writers.items()
    )


def write_model(explanation: Section) -> str:
    rows = [
        ["layer", "a", "b", "matmul", "communication", "fused", "speed-up", "overlap", "verifier"]
    ]
    for name, call in explanation["layers"].items():
        times, inputs = call["performance"], call["interface"]["inputs"]
        durations = [duration(times[f"{part}_us"]) for part in ("matmul", "comm", "fused")]
        ratios = ["-", "-"]
        if times["overlap"] is not None:
            ratios = [f"{times['speedup']:.2f}x", f"{times['overlap']:.2f}"]
        rows.append(
            [name, inputs["a"], inputs["b"], *durations, *ratios, call["correctness"]["verdict"]]
        )
    title = f"{explanation['model']}: {call['interface']['operator']}. Modelled, not measured."
    return "\n".join([title, *_table(rows), *_topology(call["topology"])])


def duration(time_us: float | None) -> str:
    """A plan that deadlocks has no time."""
    if time_us is None:
        return "never ends"
    return f"{time_us:.1f} µs" if time_us < 1e4 else f"{time_us / 1e3:.1f} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _interface(section: Section) -> Iterator[str]:
    yield from textwrap.wrap(section["schema"], _WIDTH, subsequent_indent="    ")
    rows = [[name, tensor] for name, tensor in section["inputs"].items()]
    rows += [["returns", tensor] for tensor in section["results"]]
    yield from _table(rows + [["temporary", tensor] for tensor in section["temporaries"]])


def _topology(section: Section) -> Iterator[str]:
    rate, hosts = f"{section['link_gbit_s']:.4g} Gbit/s", section["hosts"]
    links = {
        "pairs": f"Each pair has a link of {rate}",
        "ports": f"Each has a port of {rate} to a switch",
        "hosts": f"Each host has a link of {rate}" if len(hosts) > 1 else "They share memory",
    }
    yield f"{count(section['ranks'], 'rank')} on {section['target']}. {links[section['wiring']]}."
    if len(hosts) > 1 and section["roce_gbit_s"]:
        roce = f"{section['roce_gbit_s']:.4g} Gbit/s"
        yield f"That is within a server. To the others, each has a RoCE card of {roce}."
    if len(hosts) > 1:
        yield "Ranks by host: " + " | ".join(map(_ranks, hosts))
    lanes = ", ".join(f"{section[f'{job}_lanes']} {job}" for job in ("cube", "send", "receive"))
    if section["threads"]:
        yield f"A rank's lanes ({lanes}) take turns on {count(section['threads'], 'thread')}."
    else:
        yield f"Each lane has a core: {lanes}, and a relay for each cube's waits and signals."


def _memory(section: Section) -> Iterator[str]:
    workspace, bank, staging, plan = (
        _size(section[f"{name}_bytes"]) for name in ("workspace", "bank", "staging", "plan")
    )
    yield f"Calls alternate between the two banks of a {workspace} workspace."
    yield f"This one lays out {staging} of its {bank}, and its plan takes {plan}."
    rows = [
        [
            "after the bank" if run["is_scratch"] else _size(run["offset_bytes"]),
            f"{run['count']} x {_size(run['largest_bytes'])}",
            _ranks(run["writers"]),
            _ranks(run["readers"]),
        ]
        for run in section["stages"]
    ]
    if rows:
        yield from _table([["offset", "stages", "written by rank", "read by rank"], *rows])


def _schedule(section: Section) -> Iterator[str]:
    yield "Rank {rank}. A sender may be {depth} messages ahead of its reader.".format_map(section)
    if tile := section["largest_tile"]:
        yield "The largest tile is {} x {} x {} (rows, depth, columns).".format(*tile)

    def duties(lane: Section) -> list[str]:
        job = lane["name"].split()[0]
        kinds = ", ".join(work["kind"] for work in lane["work"]) or "-"
        return [job, kinds, *(_ranks(lane[key]) for key in ("sends_to", "signals", "waits_for"))]

    rows = [["lanes", "work", "writes to", "signals", "waits for", "steps", "bytes", "busy"]]
    busy = [lane for lane in section["lanes"] if lane["steps"]]
    for (_, *columns), group in itertools.groupby(busy, duties):
        lanes = list(group)
        last = f"-{lanes[-1]['name'].split()[1]}" if len(lanes) > 1 else ""
        work = [work for lane in lanes for work in lane["work"]]
        totals = [
            f"{sum(lane['steps'] for lane in lanes):,}",
            _size(sum(each["written_bytes"] for each in work)),
            duration(max(lane["busy_us"] for lane in lanes)),
        ]
        rows.append([lanes[0]["name"] + last, *columns, *totals])
    if busy:
        yield from _table(rows)
        yield "Steps and bytes written are a row's totals. Busy is its longest lane's, modelled."


def _correctness(section: Section) -> Iterable[str]:
    verdicts = {
        "passed": f"The verifier passed all ranks' {count(section['steps'], 'step')}: {_PROOF}.",
        "failed": f"The verifier FAILED the plans: {section['reason']}. Please report this.",
        "skipped": f"The verifier was not run, as {section['reason']}.",
    }
    return textwrap.wrap(verdicts[section["verdict"]], _WIDTH)


def _performance(section: Section) -> Iterator[str]:
    verdict = ""
    if section["overlap"] is not None:
        verdict = f"Fusing {'pays' if section['speedup'] > 1 else 'does not pay'} here. "
    yield f"{verdict}Modelled, not measured."
    rows = [["call", duration(section["fused_us"])]]
    if section["overlap"] is not None:
        rows = [
            ["matmul alone", duration(section["matmul_us"])],
            ["communication alone", duration(section["comm_us"])],
            ["fused", duration(section["fused_us"])],
            ["speed-up over the two in turn", f"{section['speedup']:.2f}x"],
            ["overlap", f"{section['overlap']:.2f}"],
        ]
    yield from _table(rows)


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 3)
    return f"{size_bytes / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def _ranks(ranks: list[int]) -> str:
    """Such as ``0-3,6``."""
    groups = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or "-"
