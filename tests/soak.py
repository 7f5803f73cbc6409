"""Long runs that look for a wrong result, a hang or a leak: ``make soak``."""

import argparse
import itertools

import torch

from support import network, soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--collectives", type=int, default=200_000, help="on a shmem group")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--resets", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deadline-s", type=float, default=1800, help="for the calls or cycles")
    options = parser.parse_args()
    torch.set_num_threads(1)
    mixes = {"calls": soak.mixed_calls, "collectives": soak.backend_calls}
    for (name, mix), hosts in itertools.product(mixes.items(), [(3,), (2, 1)]):
        # Calls between hosts take longer.
        if count := getattr(options, name) // (1 if len(hosts) == 1 else 10):
            enter = network.Loopback(*hosts).enter
            growth_kib = mix(count, options.seed, options.deadline_s, enter) >> 10
            print(f"{count} {name} on hosts of {hosts}: all exact; memory grew by {growth_kib} KiB")
    if options.kills:
        delay_s = max(soak.kill(options.seed * options.kills + n) for n in range(options.kills))
        print(f"{options.kills} kills: all named, within {delay_s:.2f} s")
    if options.cycles:
        growth_bytes = soak.group_cycles(options.cycles, options.seed, options.deadline_s)
        print(f"{options.cycles} groups: memory grew by {growth_bytes >> 10} KiB at most")
    if options.resets:
        with (network.Namespaces if network.Namespaces.are_possible() else network.Loopback)(
            2, 1
        ) as hosts:
            calls = soak.resets(hosts, options.resets, options.seed, options.deadline_s)
        print(f"{options.resets} resets between hosts: {calls} calls, all exact")


if __name__ == "__main__":
    main()
