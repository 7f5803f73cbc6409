"""`moe_ffn` on int8 and int4 experts, against a dense layer in float64."""

import resource

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import shmem_ops
from support import network, ranks
from support.quantised import QuantisedLayer
from support.ranks import on_both_paths, on_ranks
from support.tensors import FLOATS


def check_forms(_rank):
    for dtype, settings in zip(
        [*FLOATS, *FLOATS],
        [
            {"forms": [(8, None, False), (4, None, False)], "is_transposed": True},
            {"forms": [(4, 8, True), (8, 5, False)], "routing": "holes", "max_tokens": 9},
            {"forms": [None, (4, 2, True)], "activation": "gelu", "experts": 1, "k": 1},
            {"forms": [(8, 3, True), None], "routing": "one", "tokens": (50, 3)},
            {"width": 256, "inner": 576, "tokens": (1, 2), "is_transposed": True},
            {"routing": "none"},
        ],
        strict=True,
    ):
        QuantisedLayer(dtype=dtype, **settings).check(gradients=True)
    for empty in ("k", "width", "inner"):
        QuantisedLayer(**{empty: 0}).check()


@pytest.mark.parametrize(("world", "path"), [(1, "fused"), (3, "fused"), (2, "serial")])
def test_results_and_gradients(world, path):
    on_ranks(world, check_forms, path, threads=2)


def test_across_hosts_in_several_phases():
    def body(rank):
        check_forms(rank)
        QuantisedLayer(tokens=(700, 300), experts=4, k=3, width=256).check()
        ranks.assert_all_fused()

    network.on_hosts(network.Loopback(1, 1), body)


@on_both_paths
def test_no_copy_of_an_expert_is_made(path):
    def body(_rank):
        def step(inner):
            x = torch.ones(1, 4096, requires_grad=True)
            shapes = [(1, 2 * inner, 2048), (1, 4096, inner // 2)]
            experts = [torch.full(shape, 0x99, dtype=torch.uint8).mT for shape in shapes]
            scales = [torch.ones(1, own.shape[2]) for own in experts]
            before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            choice = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
            out = shmem_ops.moe_ffn(x, *choice, *experts, None, *scales)
            out.sum().backward()
            assert out.unique().tolist() == [inner * 4096**2]
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib

        step(128)
        # The expert takes 48 MiB as it is, and 384 MiB in float32.
        assert step(8192) < 20 << 10

    on_ranks(1, body, path)


def test_flops_fake_tensors_autocast_and_compilation():
    def body(_rank):
        layer = QuantisedLayer(tokens=(5, 9), max_tokens=9).draw()
        x, *others = layer.arguments()
        with FlopCounterMode(display=False) as counter:
            layer.ffn(x, *others)
        assert counter.get_total_flops() == 6 * len(x) * layer.k * layer.width * layer.inner
        with FakeTensorMode() as mode:
            fake = layer.ffn(*map(mode.from_tensor, [x, *others]))
        assert (fake.shape, fake.dtype) == (x.shape, x.dtype)
        with torch.autocast("cpu"):
            got = layer.ffn(x, *others)
        assert torch.equal(got, layer.ffn(x.bfloat16(), *others))
        layer.check(torch.compile(layer.ffn, fullgraph=True, backend="aot_eager"), gradients=True)

    on_ranks(2, body)


@on_both_paths
def test_one_rank_s_mistake_raises_on_both(path):
    def body(rank):
        layer = QuantisedLayer(forms=[(4, 2, True), (4, 2, False)]).draw()
        names = ["x", "expert_ids", "weights", "gate_up", "down", "gate_up_scale", "down_scale"]
        good = dict(zip(names, layer.arguments(), strict=True))
        odd = {"gate_up": good["gate_up"][..., 2:], "gate_up_scale": torch.ones(3, 38)}
        for change, error in [
            ({"down_scale": None}, "down has dtype uint8, .* quantised and has a down_scale"),
            ({"down_scale": torch.ones(24)}, r"down_scale has shape \[24\], but must be \[3, 24\]"),
            ({"down_scale": torch.ones(3, 3, 24)}, "divide the weight's 20 rows"),
            ({"down_scale": torch.ones(3, 24).half()}, "down_scale has dtype float16"),
            ({"down_scale": torch.ones(3, 24)}, r"ranks disagree.*down_scale=float32\[3, 24\]"),
            ({"down": good["down"].char()}, r"down has shape .* must be \[3, 20, 24\]"),
            ({"x": good["x"][:, 1:]}, "x has 23 columns, but must have an even number"),
            (odd, "the gate has 19 columns, but must have an even number"),
        ]:
            with pytest.raises(RuntimeError, match=error):
                shmem_ops.moe_ffn(**good | (change if rank == 1 else {}))
        good["down_scale"].requires_grad_()
        with pytest.raises(RuntimeError, match="down_scale has no gradient"):
            shmem_ops.moe_ffn(**good).sum().backward()
        good["x"].requires_grad_()
        good["down_scale"].requires_grad_(rank == 1)
        with pytest.raises(RuntimeError, match="down_scale has no gradient"):
            shmem_ops.moe_ffn(**good).sum().backward()
        layer.check()

    on_ranks(2, body, path)
