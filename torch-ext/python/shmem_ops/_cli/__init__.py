"""The ``shmem-ops`` command."""

import argparse

from shmem_ops import __version__
from shmem_ops._cli import bench, demo, doctor, explain, selftest


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="shmem-ops", description="Fused compute-communication operators for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"shmem-ops {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, bench, selftest, explain, doctor):
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args()
    try:
        options.run(options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
