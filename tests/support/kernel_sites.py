"""The synchronisation calls in the Ascend kernel's source."""

import re
from typing import NamedTuple

from support.commands import ROOT

SOURCES = [*ROOT.glob("catlass-glue/*"), *ROOT.glob("kernels/ascend/device/*")]
SYNCHRONISES = re.compile(
    r"AscendC::(\w*Flag|\w*Barrier|\w*Sync\w*|DataCache\w*)\b|aclshmem\w*(signal|quiet|fence)"
)


class Site(NamedTuple):
    file: str
    line: int
    text: str

    @property
    def place(self):
        return f"{self.file}:{self.line}"


def sites():
    return [
        Site(path.name, number, line.strip())
        for path in sorted(SOURCES)
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if SYNCHRONISES.search(line)
    ]
