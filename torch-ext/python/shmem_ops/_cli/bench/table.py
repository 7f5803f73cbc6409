"""The benchmark's rows as text."""

from shmem_ops._cli.bench.figures import Row

# Each column's key, heading and format.
_COLUMNS = [
    ("fused_us", "fused us", ".1f"),
    ("kernel_us", "kernel us", ".1f"),
    ("serial_us", "serial us", ".1f"),
    ("matmul_us", "matmul us", ".1f"),
    ("over_matmul", "/ matmul", ".2f"),
    ("over_bf16", "/ bf16", ".2f"),
    ("over_onednn", "/ oneDNN", ".2f"),
    ("over_zentorch", "/ zentorch", ".2f"),
    ("over_torch_quantised", "/ torch quantised", ".2f"),
    ("over_vendor", "/ vendor", ".2f"),
    ("speedup", "speed-up", ".2f"),
    ("speedup_pipelined", "pipelined", ".2f"),
    ("speedup_mpich", "MPICH", ".2f"),
    ("speedup_deepspeed", "DeepSpeed", ".2f"),
    ("speedup_best", "best", ".2f"),
    ("overlap", "overlap", ".2f"),
    ("bus_gb_s", "bus GB/s", ".2f"),
    ("gflops", "GFLOP/s", ".0f"),
    ("of_peak", "of peak", ".0%"),
    ("of_read", "of read", ".0%"),
]
_LABEL_WIDTH = 22


class Table:
    """Has a column for each figure of its first row, and those in `later`, but not in `hidden`."""

    def __init__(self, first: Row, later: set[str], hidden: set[str]) -> None:
        self._first = first
        self._columns = [column for column in _COLUMNS if column[0] in {*first, *later} - hidden]

    def heading(self) -> str:
        title = f"{self._first['operator']}, {self._first['dtype']}"
        names = [name for _, name, _ in self._columns]
        return f"\n{title}\n" + self._join("size" if "bytes" in self._first else "M,K,N", names)

    def line(self, name: str, row: Row) -> str:
        cells = [format(row[key], style) if key in row else "" for key, _, style in self._columns]
        return self._join(name, cells) + ("  (ran serially)" if row.get("fused") is False else "")

    def _join(self, name: str, cells: list[str]) -> str:
        widths = (max(len(heading), 5) + 2 for _, heading, _ in self._columns)
        return (name.rjust(_LABEL_WIDTH) + "".join(map(str.rjust, cells, widths))).rstrip()


def label(sizes: Row) -> str:
    if "bytes" in sizes:
        return f"{sizes['bytes']:,} bytes"
    return f"{sizes.get('routing', '')} {sizes['m']},{sizes['k']},{sizes['n']}".lstrip()
