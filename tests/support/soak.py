"""Runs that look for a wrong result, a hang or a leak. Each is seeded, and bounded in time."""

import ctypes
import gc
import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import shmem_ops
from shmem_ops import symm
from shmem_ops._cli import selftest
from shmem_ops._ops import OPERATORS
from shmem_ops._ops._rules import written
from support import c10d, network, ranks, reference
from support.faults import SharedEvent, descriptors, open_handles, status_bytes
from support.reference import DENSE, PLAIN
from support.tensors import mapped

WORLD = 3
# What the allocators and the plan cache may still settle by, after the warm-up.
SLACK_BYTES = 8 << 20
ENV = {"WORKSPACE_MB": 1}


@dataclass
class Exact:
    """A call on small whole numbers, whose result is exact and differs with `step`."""

    operator: str
    group: dist.ProcessGroup
    options: dict
    a: torch.Tensor
    b: list
    # The result is `base + step * slope`, when `step` is added to every rank's `a`.
    base: torch.Tensor
    slope: torch.Tensor

    @classmethod
    def draw(cls, shared, group):
        """Every rank of `group` gets the same call from the same `shared` state."""
        world, rank = group.size(), group.rank()
        operator = shared.choice(DENSE + PLAIN)
        # A few outgrow a stage, and so need acknowledgements.
        m, k, n = (shared.choice([0, 1, 1, 2, 3, 5, 8, 17, 33]) for _ in range(3))
        if shared.random() < 0.02:
            m, k, n = (100, 8, 700) if "matmul_" in operator else (100, 1400, 4)
        options = {"comm_turn": shared.choice([0, 0, 1, 4])} if operator in DENSE else {}
        generator = torch.Generator().manual_seed(shared.getrandbits(32))
        rows = m * world if "scatter" in operator else m
        a = torch.randint(-4, 5, (world, rows, k), generator=generator).float()
        b = torch.randint(1, 4, (world, k, n), generator=generator).float()

        def result(a):
            calls = [{"x": a[r], "a": a[r], "b": b[r]} for r in range(world)]
            return getattr(reference, operator)(calls, rank)[0]

        weight = [b[rank]] if operator in DENSE else []
        return cls(operator, group, options, a[rank], weight, result(a), result(torch.ones_like(a)))

    def check(self, step):
        step %= 251
        got = getattr(shmem_ops, self.operator)(self.a + step, *self.b, self.group, **self.options)
        if self.operator == "allgather_matmul":
            got, gathered = got
            assert torch.equal(gathered @ self.b[0], got), (self, step)
        assert torch.equal(got, self.base.add(self.slope, alpha=step)), (self, step)


@dataclass
class Repeated:
    """A call of any operator, which must keep the bits of one that matched the process group."""

    operator: str
    arguments: dict
    want: list

    @classmethod
    def draw(cls, shared, operator):
        sizes = (shared.choice([1, 2, 8, 17, 33]) for _ in range(3))
        arguments = selftest._call(operator, *sizes, torch.empty(0, dtype=torch.bfloat16))
        assert selftest._check(operator, mapped(torch.clone, arguments)) == ("fused", "")
        case = cls(operator, arguments, [])
        return replace(case, want=case.results())

    def results(self):
        caches = {name: self.arguments[name].clone() for name in written(self.operator)}
        got = getattr(torch.ops.shmem, self.operator)(**self.arguments | caches)
        return [x for x in tree_leaves((got, caches)) if x is not None]

    def check(self, step):
        assert all(map(torch.equal, self.results(), self.want)), (self, step)


class Footprint:
    def __init__(self):
        gc.collect()
        # The allocator keeps what the test's own tensors freed, which is no leak.
        ctypes.CDLL(None).malloc_trim(0)
        # A thread that has been joined stays listed for a moment.
        time.sleep(0.05)
        self.threads, self.descriptors = len(os.listdir("/proc/self/task")), len(descriptors())
        self.open_handles, self.private_bytes = len(open_handles()), status_bytes("RssAnon")

    def growth_bytes(self):
        """Checks that the process has not grown since."""
        now = Footprint()
        growth_bytes = now.private_bytes - self.private_bytes
        assert vars(now) | {"private_bytes": self.private_bytes} == vars(self), vars(now)
        assert growth_bytes < SLACK_BYTES, growth_bytes
        return growth_bytes


def jitter(own):
    chance = own.random()
    if chance < 0.002:
        # Long enough for the others to fall asleep.
        time.sleep(own.random() * 0.002)
    elif chance < 0.1:
        sum(range(own.randrange(3000)))


def mixed_calls(count, seed, deadline_s, enter=None):
    """Mixes operators, shapes and groups. Returns the most that a rank's memory grew."""

    def body(rank):
        shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
        groups = [dist.group.WORLD, dist.new_group()]
        cases = [Exact.draw(shared, groups[index % 2]) for index in range(400)]
        torch.manual_seed(own.getrandbits(32))
        cases += [Repeated.draw(shared, operator) for operator in [*OPERATORS] * 5]
        for case in cases:
            case.check(0)
        before, fused = Footprint(), ranks.calls("fused")
        for step in range(count):
            jitter(own)
            shared.choice(cases).check(step)
        assert (ranks.calls("fused"), ranks.calls("serial")) == (fused + count, 0)
        return before.growth_bytes()

    return max(ranks.run(WORLD, body, env=ENV, enter=enter, deadline_s=deadline_s))


@dataclass
class Recorded:
    """A collective of the back end, with what Gloo made of the same tensors."""

    call: Callable
    size: int
    seed: int
    want: object

    @classmethod
    def draw(cls, shared, gloo):
        call, seed = shared.choice(list(c10d.CALLS.values())), shared.getrandbits(32)
        # A few outgrow a stage, and are lent where they can be.
        size = 40_000 if shared.random() < 0.05 else shared.choice([0, 1, 2, 17, 300])
        return cls(call, size, seed, call(c10d.values(gloo.rank(), seed), size, gloo, False)[0])

    def start(self, group, is_async):
        """Returns what waits for it, and checks it."""
        got, work = self.call(c10d.values(group.rank(), self.seed), self.size, group, is_async)

        def finish():
            if work:
                work.wait()
            assert all(map(torch.equal, tree_leaves(got), tree_leaves(self.want))), self

        return finish


def backend_calls(count, seed, deadline_s, enter=None):
    """Mixes blocking and queued collectives with operators, on the back end. Returns as above."""

    def body(rank):
        shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
        group, pending = dist.new_group(backend="shmem"), []
        cases = [Recorded.draw(shared, dist.group.WORLD) for _ in range(100)]
        operators = [Exact.draw(shared, group) for _ in range(20)]
        for case in cases:
            case.start(group, True)()
        before = Footprint()
        for step in range(count):
            jitter(own)
            if shared.random() < 0.1:
                shared.choice(operators).check(step)
            else:
                # Ranks need not agree on which calls block, nor on when they wait.
                pending.append(shared.choice(cases).start(group, own.random() < 0.7))
            while pending and (own.random() < 0.45 or len(pending) > 20 or step == count - 1):
                pending.pop(own.randrange(len(pending)))()
        assert (ranks.calls("fused"), ranks.calls("serial")) == (count + len(cases), 0)
        return before.growth_bytes()

    return max(ranks.run(WORLD, body, env=ENV, enter=enter, deadline_s=deadline_s))


def kill(seed):
    """Kills a rank at a random moment. Returns how long the slowest survivor took to say so."""
    plan, death, ready = random.Random(seed), SharedEvent(), [SharedEvent() for _ in range(WORLD)]
    # From before the first call, through connecting, to well into the calls.
    victim, after_s = plan.randrange(WORLD), 10 ** plan.uniform(-4, -0.7)

    backend = ["gloo", "shmem"][seed % 2]

    def body(rank):
        shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
        cases = [Exact.draw(shared, dist.group.WORLD) for _ in range(20)]
        ready[rank].mark()
        for moment in ready:
            moment.wait()
        if rank == victim:
            death.die(after_s)
        with death.raises(f"rank {victim} died"):
            for step in range(1 << 30):
                jitter(own)
                if backend == "shmem":
                    x = torch.ones(WORLD, 20_000)
                    dist.all_to_all_single(x.clone(), x, async_op=True)
                shared.choice(cases).check(step)
        noticed_s = death.age_s()
        dist.destroy_process_group()
        assert open_handles() == []
        return noticed_s

    delays_s = ranks.run(
        WORLD, body, env=ENV, timeout_s=3600, deadline_s=30, killed={victim}, backend=backend
    )
    return max(filter(None, delays_s))


def group_cycles(count, seed, deadline_s):
    """Makes, uses and destroys groups. Returns the most that a rank's memory grew."""

    def body(_rank):
        shared = random.Random(seed)

        def cycle(step):
            group = dist.new_group()
            for _ in range(3):
                Exact.draw(shared, group).check(step)
            dist.destroy_process_group(group)

        for step in range(5):
            cycle(step)
        before = Footprint()
        for step in range(count):
            cycle(step)
        ranks.assert_all_fused()
        return before.growth_bytes()

    return max(ranks.run(WORLD, body, env=ENV, deadline_s=deadline_s))


def resets(hosts, count, seed, deadline_s):
    """Resets connections at `count` random moments of calls and atomics. Returns how many calls."""

    def body(rank):
        shared, world = random.Random(seed), hosts.world
        cases = [Exact.draw(shared, dist.group.WORLD) for _ in range(100)]
        large, total = torch.arange(200_000.0), symm.empty(1, torch.int64).zero_()
        buffer, seen = symm.empty((world, 50_000), torch.float32), torch.empty(50_000)
        symm.barrier()

        def inject_resets():
            own = random.Random(f"{seed} {rank}")
            some, every = (lambda: own.random() < 0.2), (lambda: True)
            for _ in range(rank, count, world):
                # Without a step in between, the link might never be back.
                stepped.clear()
                stepped.wait()
                time.sleep(own.uniform(0, 0.05 * world))
                while not network.reset_connections(own.choice([some, every])):
                    time.sleep(0.01)

        stepped = threading.Event()
        thread, step = threading.Thread(target=inject_resets, daemon=True), 0
        thread.start()
        while shmem_ops.all_reduce(torch.tensor([float(thread.is_alive())])):
            step += 1
            stepped.set()
            shared.choice(cases).check(step)
            assert torch.equal(shmem_ops.all_reduce(large + step), world * (large + step))
            assert torch.equal(shmem_ops.all_gather(large + step), (large + step).repeat(world))
            for pe in list(range(world)) * 5:
                symm.atomic(total, "add", 1, pe)
            symm.put(buffer[rank], large[:50_000] + step, (rank - 1) % world)
            symm.get(seen, buffer[rank], (rank - 1) % world)
            assert torch.equal(seen, large[:50_000] + step)
        symm.barrier()
        assert total == 5 * world * step
        ranks.assert_all_fused()
        return ranks.calls("fused")

    env = ENV | {"RETRIES": 3, "RETRY_INTERVAL_S": 0.05}
    return max(ranks.run(hosts.world, body, env=env, enter=hosts.enter, deadline_s=deadline_s))
