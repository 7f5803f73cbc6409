"""Takes each synchronisation call out of the kernel in turn, and expects the twin to object.

The twin knows the file and line of each such call, and TWIN_SKIP turns those that it names into
nothing. So a mutant needs no build of its own.
"""

import itertools
import os
import re

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import symm
from support import norm, on_twin
from support.cases import Case
from support.kernel_sites import sites

BF16 = {"dtype": torch.bfloat16}
# Between them they reach every call, with every buffer reused.
WORKLOAD = [
    Case("matmul_reduce_scatter", (12, 600), 40, **BF16, bias=True, options={"comm_turn": 3}),
    Case("all_reduce", (3, 6000), options={"reduce_op": "avg"}),
    Case("all_gather", (5, 8000)),
    Case("allgather_matmul", (300, 0), 40, **BF16),
]
INT8, SCALES = torch.ones(12, 8, dtype=torch.int8), torch.ones(12)
# In more strips than there are stages to unpack them into.
INT4 = [torch.ones(2, 8, **BF16), torch.ones(4, 1100, dtype=torch.uint8)]
EXPERTS = [torch.ones(3, 16, **BF16), torch.tensor([[0, 1]] * 3), torch.ones(3, 2)]
EXPERTS += [torch.ones(1, 16, 32, **BF16), torch.ones(1, 16, 16, **BF16)]


def one_sided(group):
    word = symm.empty((), torch.int32, group)
    symm.signal(word, 1, dist.get_rank(group))
    symm.signal(word, 2, dist.get_rank(group), "add")
    symm.wait_until(word, "eq", 3)


def quantised_experts(group):
    """Again and again, so that a core which only unpacks has seen other counts at that address."""
    x, ids, weights, gate_up, down = EXPERTS
    for call in range(6):
        own = ids.where(torch.arange(3)[:, None] <= call % 3, -1)
        scale = torch.ones(1, 32)
        shmem_ops.moe_ffn(x, own, weights, gate_up.char(), down, group, scale, max_tokens=3)


def verdicts(mutants, groups=1, servers=1, engine="mte", only=None, blocks=2):
    """For each list of sites, the errors that the ranks got without them."""

    def verdict(mutant):
        # Connecting runs the kernel too, and would fall back to serial if that failed.
        connected = [dist.new_group() for _ in range(groups)]
        for group in connected:
            Case("all_gather", (1,)).check(group, seed=1)
        os.environ["TWIN_SKIP"] = ",".join(site.place for site in mutant)
        errors = ""
        for group in connected:
            try:
                if only:
                    only(group)
                    continue
                for case in WORKLOAD:
                    case.check(group, seed=1)
                shmem_ops.matmul_allreduce(INT8, INT8.t(), group, None, SCALES, SCALES, comm_turn=3)
                shmem_ops.matmul_allreduce(*INT4, group, b_scale=torch.ones(1, 1100, 2))
                shmem_ops.moe_ffn(*EXPERTS, group, max_tokens=3)
                norm.check((2,), 8, 100, torch.bfloat16, group=group)
            except RuntimeError as error:
                errors += str(error)
            finally:
                dist.barrier()
                dist.destroy_process_group(group)
        del os.environ["TWIN_SKIP"]
        return errors

    def body(_rank):
        return [verdict(mutant) for mutant in mutants]

    def env(rank):
        return {"WORKSPACE_MB": 1, "TIMEOUT_S": 10, "HOST": rank % servers, "NPU_ENGINE": engine}

    by_rank = on_twin.run(2, body, blocks=blocks, env=env)
    return ["".join(errors) for errors in zip(*by_rank, strict=True)]


def settings_that_reach(site):
    special = {"sdma.h": {"engine": "sdma"}, "one_sided.h": {"only": one_sided}}
    special["unpack.h"] = {"only": quantised_experts, "blocks": 3}
    return {"servers": 2} if "roce" in site.text else special.get(site.file, {})


def test_the_workload_passes_with_nothing_removed():
    assert verdicts([[]], groups=2) == verdicts([[]], servers=2) == [""]
    assert verdicts([[]], engine="sdma") == verdicts([[]], only=one_sided) == [""]
    assert verdicts([[]], only=quantised_experts, blocks=3) == [""]


def test_every_synchronisation_call_is_needed():
    assert len(sites()) > 40
    found = {}
    for site, settings in ((site, settings_that_reach(site)) for site in sites()):
        found |= {site: verdicts([[site]], **settings)[0]} if settings else {}
    usual = [site for site in sites() if site not in found]
    found |= zip(usual, verdicts([[site] for site in usual]), strict=True)
    for site, verdict in found.items():
        # A second group's plans get the memory of the first's, which the caches may still hold.
        verdict = verdict or verdicts([[site]], groups=2)[0]
        # With no signals at all, nothing goes wrong but that the waits run out.
        expected = "timed out" if "signal_op" in site.text else r"twin: rank \d, block \d, .*step"
        assert re.search(expected, verdict), f"{site} survives: {verdict}"


def test_every_event_is_needed():
    """An event's sets and waits go together, so only the race that it prevented is left to find."""

    def event_of(site):
        return re.search(r"(?<=Event::)\w+|k\w+Flag|$", site.text)[0]

    events = itertools.groupby(sorted(filter(event_of, sites()), key=event_of), event_of)
    mutants = {name: list(members) for name, members in events}
    assert len(mutants) > 12
    for name, verdict in zip(mutants, verdicts(list(mutants.values())), strict=True):
        assert re.search("race: |set twice", verdict), f"{name} survives: {verdict}"
