"""The pipelined path, and what it shares with the serial one: its results, bytes and overlap."""

import itertools

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._ops import OPERATORS, _pipeline
from shmem_ops._runtime.collectives import Collectives
from support import exchanges, network, ranks
from support.cases import EMPTY_SHAPES, Case, every_operator, grid
from support.faults import good_call, raises_soon
from support.reference import DENSE
from support.tensors import assert_same, integers, transposed


def on_hosts(hosts, body, backend="pipelined"):
    def checked(rank):
        torch.manual_seed(0)
        with ranks.expect_path("serial", f"SHMEM_OPS_BACKEND is {backend}"):
            return body(rank)

    with hosts:
        return ranks.run(hosts.world, checked, env={"BACKEND": backend}, enter=hosts.enter)


def record_steps():
    """A list that gains "s" as a collective starts, "w" at its wait and "m" for a matmul."""
    steps, start, mm = [], Collectives._start, torch.mm

    def recorded_start(*arguments):
        steps.append("s")
        wait = start(*arguments)
        return lambda: (steps.append("w"), wait())[1]

    Collectives._start = recorded_start
    torch.mm = lambda *arguments, **options: (steps.append("m"), mm(*arguments, **options))[1]
    return steps


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1)])
def test_results_in_chunks(sizes):
    world = sum(sizes)

    def body(_rank):
        # So that small calls are cut as large ones are: by rows, or by columns if those are more.
        _pipeline._CPU_CHUNK = (64, 1)
        for case in grid(
            world, [(9, 17, 70), (21, 8, 5), *EMPTY_SHAPES[:3]], [torch.bfloat16], [transposed]
        ):
            case.check()
        turns = {"comm_turn": 3}
        for options in ({"gather_index": 1}, {"gather_output": False}, {"gather_dim": 1}):
            for shape in [(2, 5, 8), (5, 2, 8)]:
                Case("allgather_matmul", shape, 7, bias=True, options=options | turns).check()
        for shape, more in itertools.product([(2, 2 * world, 8), (7, world, 8)], [{}, turns]):
            options = more | {"reduce_op": "avg", "out_dtype": torch.float32}
            Case("matmul_allreduce", shape, 31, torch.half, True, options).check()
            options |= {"scatter_dim": 1}
            Case("matmul_reduce_scatter", shape, 31, torch.half, True, options).check()
        exchanges.check_each(exchanges.dense_calls(world, (7, 3), 5, 6))

    on_hosts(network.Loopback(*sizes), body)


@pytest.mark.parametrize("world", [2, 3])
def test_results_too_large_to_travel_with_the_header(world):
    def body(_rank):
        for case in every_operator(world, 520, 520, 1):
            if case.n is None:
                case.check()

    on_hosts(network.Loopback(world), body)


def test_int8_in_chunks_has_the_bits_of_one_chunk():
    def body(rank):
        torch.manual_seed(rank)
        a, b = (integers(*shape, dtype=torch.int8) for shape in [(6, 6, 9), (9, 8)])
        scales = {"a_scale": torch.rand(6, 6), "b_scale": torch.rand(8)}
        calls = [(operator, {}) for operator in DENSE] + [(DENSE[0], {"gather_index": 1})]
        for operator, options in calls:
            call = getattr(shmem_ops, operator)
            whole, cut = (call(a, b, **scales, **options, comm_turn=n)[0] for n in (1, 4))
            assert_same(cut, whole, operator)

    on_hosts(network.Loopback(3), body)


@pytest.mark.parametrize("backend", ["pipelined", "serial"])
def test_sums_are_in_fp32_and_in_rank_order(backend):
    def body(rank):
        # In bfloat16 the first column would lose its 1. In another order the second would keep it.
        terms = torch.tensor([[256, 2**30], [1, 1], [-256, -(2**30)]]).bfloat16()
        x, identity = terms[rank].repeat(6, 1), torch.eye(2).bfloat16()
        results = [shmem_ops.all_reduce(x), shmem_ops.reduce_scatter(x)]
        results += [getattr(shmem_ops, name)(x, identity, comm_turn=2) for name in DENSE[1:]]
        assert all(row == [1, 0] for result in results for row in result.tolist())

    on_hosts(network.Loopback(3), body, backend)


@pytest.mark.parametrize(
    ("sizes", "backend", "turn", "orders"),
    [
        ((2,), "pipelined", 3, "sssmwmwmwm msmsmsmwww msmsmswww"),
        ((1, 1), "pipelined", 0, "sssmwmwmwm msmsmsmsmwwww msmsmsmswwww"),
        ((2,), "pipelined", 0, "swm msw msw"),
        ((1, 1), "serial", 3, "swm msw msw"),
    ],
)
def test_matmuls_run_beside_collectives_if_that_can_pay(sizes, backend, turn, orders):
    def body(_rank):
        a, b = torch.ones(256, 256), torch.ones(256, 320)
        # The first call asks which hosts the ranks are on.
        shmem_ops.allgather_matmul(a, b)
        steps = record_steps()
        for operator, expected in zip(DENSE, orders.split(), strict=True):
            steps.clear()
            getattr(shmem_ops, operator)(a, b, comm_turn=turn)
            assert "".join(steps) == expected, operator

    on_hosts(network.Loopback(*sizes), body, backend)


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_that_would_cut_or_send_differently_are_named(world):
    def body(rank):
        # Empty, with the header, too large for that, and in chunks.
        calls = [(0, 0), (world, 0), (600 * world, 0), (4 * world, 2)]
        for pair, operator in itertools.product(itertools.permutations(calls, 2), DENSE[:2]):
            rows, turn = pair[rank == 1]
            with raises_soon(f"rank 1 called {operator}.*\\[{pair[1][0]}, 512\\]"):
                getattr(shmem_ops, operator)(
                    torch.ones(rows, 512), torch.ones(512, 512), comm_turn=turn
                )
        good_call()

    on_hosts(network.Loopback(world), body)


@pytest.mark.parametrize(("world", "backend"), [(2, "pipelined"), (3, "pipelined"), (3, "serial")])
def test_no_more_bytes_are_sent_than_by_the_best_collective(world, backend):
    def sent_bytes(call):
        dist.barrier()
        before = network.tcp_sent_bytes()
        call()
        dist.barrier()
        return network.tcp_sent_bytes() - before

    def body(_rank):
        good_call()
        for name, operator in OPERATORS.items():
            if name == "kv_shuffle" or len(operator.variants) > 1:
                continue
            shape = (768, 384, 384) if operator.flops else (384, 512)
            case = operator.case(shape, torch.empty(0, dtype=torch.bfloat16))
            options = {"comm_turn": 4} if operator.is_dense else {}
            ours = sent_bytes(lambda: operator.function(**case.arguments, **options))  # noqa: B023
            stock = sent_bytes(lambda: case.stock(*case.arguments.values()))  # noqa: B023
            # The allowance is for the call's header, and for Gloo's on each message.
            assert case.sent_bytes <= ours <= 1.02 * min(stock, case.sent_bytes), name

    on_hosts(network.Loopback(world - 1, 1), body, backend)
