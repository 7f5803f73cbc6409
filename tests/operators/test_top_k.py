"""`moe_dispatch`, `moe_combine` and `moe_ffn`, against a dense layer in one process."""

import ctypes
import mmap

import pytest
import torch

import shmem_ops
from support import network, ranks
from support.top_k import Layer, check_bad_ids, varied

SMALLEST = {"WORKSPACE_MB": 1}


@pytest.mark.parametrize(
    ("world", "path"), [(1, "fused"), (2, "fused"), (3, "fused"), (8, "fused"), (3, "serial")]
)
def test_results_and_gradients(world, path):
    def body(_rank):
        for layer in varied(torch.float32):
            layer.check_exchanges()
            layer.check(gradients=True)
            if world < 8:
                layer.check(layer.in_parts, gradients=True)
        for dtype in (torch.bfloat16, torch.float16):
            Layer(dtype=dtype, k=3).check_exchanges()
            Layer(dtype=dtype, width=70, inner=130).check(gradients=True)
        Layer(tokens=(30, 7), experts=256, k=8, width=8, inner=4).check(gradients=world < 8)
        for empty in ("k", "width", "inner"):
            Layer(**{empty: 0}).check()

    ranks.on_ranks(world, body, path, SMALLEST)


def check_many_messages(_rank):
    for layer in [
        Layer(tokens=(700, 300), experts=4, k=3, width=256, routing="holes"),
        Layer(tokens=(600, 20), experts=5, k=2, width=300, routing="one", max_tokens=600),
        Layer(tokens=(9, 40), experts=8, k=4, width=512, inner=600, max_tokens=500),
        # Between hosts, these start and end with a phase of each rank's own rows.
        Layer(tokens=(400, 330), experts=4, width=1024, inner=8),
        Layer(tokens=(0, 500), experts=6, width=1024, inner=8, routing="one"),
        # A row is longer than a stage.
        Layer(tokens=(3, 2), experts=1, width=70_000, inner=1),
    ]:
        layer.check_exchanges()
        layer.check()


def test_many_messages_on_several_threads():
    ranks.on_ranks(2, check_many_messages, env=SMALLEST, threads=3)


@pytest.mark.parametrize(("sizes", "env"), [((1, 1), {}), ((2, 1), SMALLEST)])
def test_across_hosts(sizes, env):
    def body(rank):
        check_many_messages(rank)
        for layer in varied(torch.bfloat16):
            layer.check(gradients=True)
        check_bad_ids(torch.float32, 6, ["but must be -1 or in", "is -2", "twice"])

    network.on_hosts(network.Loopback(*sizes), body, env=env)


def test_a_token_crosses_once_and_unused_room_does_not_travel():
    def body(rank):
        layer = Layer(tokens=(200,), experts=4, k=4, width=1024, inner=4, max_tokens=1000).draw()
        x, _, *others = layer.arguments()
        ids = torch.arange(4).expand(200, 4) + 4 * (1 - rank)
        layer.ffn(x, ids, *others)
        shmem_ops.all_reduce(torch.ones(1))
        before = network.tcp_sent_bytes()
        layer.ffn(x, ids, *others)
        # Once out, and once back from each of its four experts.
        assert 5 * x.nbytes <= network.tcp_sent_bytes() - before < 5.1 * x.nbytes

    network.on_hosts(network.Loopback(1, 1), body)


def test_an_expert_without_rows_is_not_read():
    def body(_rank):
        layer = Layer(experts=2, width=64, inner=64, routing="one").draw()
        *choices, gate_up, down = layer.arguments()
        expected, guarded = layer.ffn(*choices, gate_up, down), []
        for weight in (gate_up, down):
            pages = torch.frombuffer(mmap.mmap(-1, weight.nbytes), dtype=weight.dtype)
            guarded.append(pages.view_as(weight).copy_(weight))
            start, size = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(weight[0].nbytes)
            assert ctypes.CDLL(None).mprotect(start, size, 0) == 0
        assert torch.equal(layer.ffn(*choices, *guarded), expected)

    ranks.on_ranks(2, body)


@ranks.on_both_paths
def test_mistakes_raise_on_every_rank_and_leave_the_group_usable(path):
    def body(rank):
        errors = [
            r"\[3, 1\] is 9, but must be -1 or in 0..=8",
            r"\[3, 0\] is -2",
            r"\[3, 1\].*twice",
        ]
        for max_tokens in (0, 6):
            check_bad_ids(torch.float32, max_tokens, errors)
        layer = Layer(tokens=(4, 6)).draw()
        names = ["x", "expert_ids", "weights", "gate_up", "down"]
        good = dict(zip(names, layer.arguments(), strict=True))
        x, ids, weights, gate_up, down = good.values()
        with pytest.raises(RuntimeError, match="x has 6 tokens, but must have at most max_tokens"):
            shmem_ops.moe_ffn(**good, max_tokens=5)
        for change, error in [
            ({"expert_ids": ids.long() + 2**32}, r"expert_ids\[0, 0\] is \d{10}"),
            ({"expert_ids": ids.float()}, "must be int32 or int64"),
            ({"expert_ids": ids[0, 0]}, "expert_ids has shape"),
            ({"weights": weights[:, :1]}, "weights has shape"),
            ({"weights": weights.double()}, "weights has dtype"),
            ({"gate_up": gate_up[..., 1:]}, "gate_up has shape"),
            ({"down": down.mT}, "down has shape"),
            ({"down": down[0, 0, 0]}, "down has shape"),
            ({"down": down.half()}, "down has dtype"),
            ({"down_scale": torch.ones(3, 24)}, "down_scale"),
            ({"activation": "tanh"}, "activation is"),
            ({"activation": "relu"}, "ranks disagree"),
            ({"max_tokens": 8}, "ranks disagree"),
            ({"max_tokens": -1}, "max_tokens is -1"),
            ({"max_tokens": 2**40}, "too many"),
        ]:
            with pytest.raises(RuntimeError, match=error):
                shmem_ops.moe_ffn(**good | (change if rank == 1 else {}))
        with pytest.raises(RuntimeError, match="num_experts is 8, but must be a positive multiple"):
            shmem_ops.moe_dispatch(x, ids, 8)
        rows, _, handle = shmem_ops.moe_dispatch(x, ids, 9)
        for wrong, error in [
            ((rows[1:], weights, handle), r"rank 1 refused.* it has \d+ rows, but"),
            ((rows, weights, handle + 1000), "rank 1 refused.* must be -1 or in"),
            ((rows, weights, handle[0]), "must be what moe_dispatch returned"),
            ((rows, weights[:, :1], handle), "weights has shape"),
        ]:
            with pytest.raises(RuntimeError, match=error):
                shmem_ops.moe_combine(*(wrong if rank == 1 else (rows, weights, handle)))
        layer.check()

    ranks.on_ranks(3, body, path)


def test_second_derivatives_are_right_or_refused():
    def body(_rank):
        layer = Layer(tokens=(4, 6), max_tokens=7).draw()
        x, ids, weights, *experts = layer.arguments()

        def penalised(forward, *leaves):
            out = forward(*(own.requires_grad_() for own in leaves))
            slopes = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
            return torch.autograd.grad(sum(own.square().sum() for own in slopes), leaves)

        whole = [own.double() for own in (layer.x, layer.weights, layer.gate_up, layer.down)]
        expected = penalised(lambda *leaves: layer.dense(*leaves, *whole[2:]), *whole[:2])
        got = penalised(lambda x, weights: layer.in_parts(x, ids, weights, *experts), x, weights)
        for own, everybody in zip(got, expected, strict=True):
            layer.close(own, layer.own(everybody))
        with pytest.raises(RuntimeError, match="no second derivative"):
            penalised(lambda x, weights: layer.ffn(x, ids, weights, *experts), x, weights)

    ranks.on_ranks(2, body)


def test_autocast_casts_the_tokens_and_the_experts():
    def body(_rank):
        x, ids, weights, gate_up, down = Layer().draw().arguments()
        with torch.autocast("cpu"):
            got = shmem_ops.moe_ffn(x, ids, weights, gate_up, down)
        cast = (x.bfloat16(), ids, weights, gate_up.bfloat16(), down.bfloat16())
        assert torch.equal(got, shmem_ops.moe_ffn(*cast))

    ranks.on_ranks(2, body)


def test_one_compiled_graph_serves_every_routing():
    def body(_rank):
        for max_tokens in (0, 9):
            layer = Layer(tokens=(5, 9), max_tokens=max_tokens, routing="holes").draw()

            def both(*arguments, layer=layer):
                return (layer.ffn(*arguments) + layer.in_parts(*arguments)) / 2

            torch.compiler.reset()
            compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
            layer.check(compiled, gradients=True)
            with torch.compiler.set_stance("fail_on_recompile"):
                layer.check(compiled, gradients=True)

    ranks.on_ranks(2, body)
