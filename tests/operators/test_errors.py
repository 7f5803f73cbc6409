"""Bad input gets an error that names its cause, on every rank, and the group stays usable."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shmem_ops
from support import ranks

ops = torch.ops.shmem


def ones(*shape, **options):
    return torch.ones(shape, **options)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def assert_usable(world=2):
    assert ops.matmul_reduce_scatter(ones(2 * world, 8), ones(8, 4)).eq(8 * world).all()


# An operator, what replaces its good arguments, and what the error must say.
REFUSALS = [
    ("allgather_matmul", {"a": ones(8)}, r"a has shape \[8\].*two or more dimensions"),
    ("allgather_matmul", {"b": ones(7, 6)}, r"b has shape \[7, 6\], but must be \[8, N\]"),
    ("matmul_allreduce", {"b": ones(1, 8, 6)}, r"b has shape \[1, 8, 6\]"),
    ("matmul_allreduce", {"a": ones(4, 8).double()}, "a has dtype float64.*float16, bfloat16"),
    ("matmul_allreduce", {"b": ones(8, 6).half()}, "b has dtype float16, but must be float32"),
    ("matmul_allreduce", {"b": ones(8, 6, device="meta")}, "b is on device meta"),
    ("matmul_allreduce", {"a": ones(4, 8).to_sparse()}, "a is sparse.*dense"),
    ("matmul_allreduce", {"b": freed(ones(8, 6))}, "b is .* storage of 0 bytes"),
    ("matmul_allreduce", {"bias": ones(5)}, r"bias has shape \[5\], but must be \[6\]"),
    ("matmul_allreduce", {"bias": ones(1, 6)}, r"bias has shape \[1, 6\]"),
    ("matmul_allreduce", {"bias": ones(6).long()}, "bias has dtype int64, but must be float32"),
    ("matmul_allreduce", {"a_scale": ones(4)}, "a_scale .* None for float32"),
    ("matmul_allreduce", {"b_scale": ones(6)}, "b_scale .* None for float32"),
    ("matmul_allreduce", {"out_dtype": torch.int32}, "out_dtype is int32, but must be float16"),
    ("matmul_allreduce", {"comm_turn": -1}, "comm_turn is -1"),
    ("matmul_allreduce", {"reduce_op": "max"}, 'reduce_op is "max", but must be "sum" or "avg"'),
    ("allgather_matmul", {"gather_dim": 1}, "gather_dim is 1.*last dimension"),
    ("allgather_matmul", {"gather_dim": -3}, "gather_dim is -3"),
    ("allgather_matmul", {"gather_index": 2}, "gather_index is 2, but must be 0 .* or 1"),
    ("allgather_matmul", {"gather_index": 1, "bias": ones(6)}, r"bias .* must be \[12\]"),
    ("matmul_reduce_scatter", {"scatter_dim": -1}, "scatter_dim is -1"),
    ("matmul_reduce_scatter", {"a": ones(7, 8)}, r"a has shape \[7, 8\].*divisible.* 2 ranks"),
    ("all_gather", {"gather_dim": 2}, "gather_dim is 2"),
    ("all_gather", {"x": torch.tensor(1.0)}, "scalar"),
    ("all_gather", {"x": ones(1).expand(2**62)}, "too large"),
    ("all_gather", {"x": ones(1).expand(2**48)}, "not enough memory"),
    ("reduce_scatter", {"x": ones(3)}, r"x has shape \[3\].*divisible"),
    ("reduce_scatter", {"reduce_op": "SUM"}, 'reduce_op is "SUM"'),
    ("all_reduce", {"x": ones(4).bool()}, "x has dtype bool"),
    ("all_reduce", {"x": ones(4).int(), "reduce_op": "avg"}, "reduce_op is .avg.* int32"),
]

backends = pytest.mark.parametrize("backend", ["auto", "serial"])


def call(operator, **changes):
    good = {"a": ones(4, 8), "b": ones(8, 6)} if "matmul" in operator else {"x": ones(4, 8)}
    return getattr(ops, operator)(**good | changes)


@backends
@pytest.mark.parametrize("culprits", [{0, 1}, {1}])
def test_a_refused_call_raises_on_every_rank(backend, culprits):
    def body(rank):
        with ranks.expect_path("serial" if backend == "serial" else "fused"):
            for operator, changes, message in REFUSALS:
                blame = "" if rank in culprits else "rank 1 refused its call: .*"
                with pytest.raises(RuntimeError, match=f"shmem.{operator}: {blame}.*{message}"):
                    call(operator, **(changes if rank in culprits else {}))
                assert_usable()
        assert ranks.calls("fused") + ranks.calls("serial") == len(REFUSALS)

    ranks.run(2, body, env={"BACKEND": backend})


@backends
def test_ranks_that_disagree_say_who_passed_what(backend):
    def body(rank):
        with ranks.expect_path("serial" if backend == "serial" else "fused"):
            message = r"rank 0 called .*a=float32\[3, 8\].*rank 1 called .*a=float32\[4, 8\]"
            with pytest.raises(RuntimeError, match=message):
                call("allgather_matmul", a=ones(3 + rank, 8))
            assert_usable()

    ranks.run(2, body, env={"BACKEND": backend})


@pytest.mark.parametrize("culprits", [{0, 1}, {1}])
def test_a_bad_setting_raises_on_every_rank_and_can_be_mended(culprits):
    bad = {
        "WORKSPACE_MB": ["0", "-1", "1.5", "lots", "9" * 30],
        "TIMEOUT_S": ["0", "-3", "nan", "soon"],
        "ISA": ["sse9"],
        "COMM_THREADS": ["-1"],
        "BACKEND": ["fast"],
    }

    def body(rank):
        for name, values in bad.items():
            for value in values:
                if rank in culprits:
                    os.environ[f"SHMEM_OPS_{name}"] = value
                message = f'rank {min(culprits)} .*SHMEM_OPS_{name} is "{value}", but must be'
                with pytest.raises(RuntimeError, match=message):
                    assert_usable()
                os.environ.pop(f"SHMEM_OPS_{name}", None)
        assert_usable()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_tensor_that_the_dispatcher_rejects_is_refused_too():
    def body(rank):
        x = torch.nested.nested_tensor([ones(2), ones(3)]) if rank == 1 else ones(2)
        with pytest.raises(RuntimeError, match=r"shmem\.all_reduce: .*dense"):
            shmem_ops.all_reduce(x)
        assert_usable()

    ranks.run(2, body)


def test_a_wrong_group():
    def body(rank):
        with pytest.raises(RuntimeError, match=r"shmem\.all_reduce: group is 'nope'.*\['0'\]"):
            ops.all_reduce(ones(2), "nope")
        with pytest.raises(RuntimeError, match=r"shmem\.all_reduce: group is 3, but must be"):
            shmem_ops.all_reduce(ones(2), 3)
        with pytest.raises(RuntimeError, match="group is a 2-D DeviceMesh"):
            shmem_ops.all_reduce(ones(2), init_device_mesh("cpu", (1, 2)))
        alone = dist.new_group([0])
        if rank == 1:
            with pytest.raises(RuntimeError, match="not a member"):
                shmem_ops.all_reduce(ones(2), alone)
        assert_usable()

    ranks.run(2, body)


def test_every_operator_before_init_process_group():
    def body(_rank):
        for operator in {refusal[0] for refusal in REFUSALS}:
            with pytest.raises(RuntimeError, match=f"shmem.{operator}: .*init_process_group"):
                call(operator)
        ranks.init_group()
        assert_usable(1)

    ranks.run(1, body, init=False)


@backends
def test_a_call_that_fails_in_any_way_before_it_reaches_the_group_takes_its_turn(backend):
    class Failing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise KeyError("its own reason")

    def body(rank):
        jagged = torch.nested.nested_tensor([ones(2), ones(3)], layout=torch.jagged)
        for odd, error in [(jagged, NotImplementedError), (ones(3).as_subclass(Failing), KeyError)]:
            with pytest.raises([error, RuntimeError][rank], match=[None, "rank 0 refused"][rank]):
                shmem_ops.all_reduce([odd, ones(3)][rank])
            assert shmem_ops.all_reduce(ones(3) * (rank + 5)).eq(11).all()

    ranks.on_ranks(2, body, "serial" if backend == "serial" else "fused")


def test_the_twin_on_one_rank_only_is_named():
    def body(_rank):
        with pytest.raises(
            RuntimeError, match=r"ranks disagree: .* rank 1 .*SHMEM_OPS_BACKEND=twin"
        ):
            shmem_ops.all_reduce(ones(3))

    ranks.run(2, body, env=lambda rank: {"BACKEND": ["auto", "twin"][rank]})
