"""Where a rank's memory goes on a machine with several NUMA nodes.

A rank allocates its own heap, and each thread is the first to touch its own scratch memory. Linux
puts both on the node where that happens, so they stay near a rank only if it is bound to one node.
"""

import os
from pathlib import Path

NODES = Path("/sys/devices/system/node")


def placement() -> str:
    """What `doctor` says of this process."""
    cores = {path.parent.name[4:]: _cores(path.read_text()) for path in NODES.glob("node*/cpulist")}
    nodes = sorted((node for node in cores if cores[node]), key=int)
    own = [node for node in nodes if cores[node] & os.sched_getaffinity(0)]
    if len(nodes) < 2:
        return "one node, so ranks need no binding"
    if len(own) == 1:
        return f"bound to node {own[0]} of {len(nodes)}"
    return (
        f"WARNING: not bound, so a rank may run on nodes {', '.join(own)}, far from its memory. "
        "Start each with `numactl --cpunodebind=NODE`"
    )


def _cores(cpulist: str) -> set[int]:
    """Reads a list such as ``0-3,8``."""
    spans = (span.split("-") for span in cpulist.replace(",", " ").split())
    return {core for ends in spans for core in range(int(ends[0]), int(ends[-1]) + 1)}
