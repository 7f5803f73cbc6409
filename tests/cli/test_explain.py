"""`shmem-ops explain`, called in this process."""

import json
import signal
import sys
from xml.etree import ElementTree

import pytest

import shmem_ops
from shmem_ops._cli import main
from shmem_ops._cli.explain import explain
from support import ranks
from support.faults import INTERRUPT_S, SharedEvent

SECTIONS = ["interface", "semantics", "topology", "memory", "schedule", "correctness"]
SMALL = ["--m=384", "--k=192", "--n=288", "--ranks=3"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shmem-ops", "explain", *arguments])
        main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("target", ["--target=cpu", "--hosts=2", "--target=a2", "--target=a3"])
@pytest.mark.parametrize("operator", shmem_ops.stats())
def test_every_operator_on_every_target(command, tmp_path, operator, target):
    found = json.loads(command(operator, *SMALL, target, "--json"))
    assert list(found) == [*SECTIONS, "performance"]
    assert found["correctness"]["verdict"] == "passed"
    times = found["performance"]
    assert times["basis"] == "modelled"
    assert (times["matmul_us"] > 0) == ("matmul" in operator)
    assert times["comm_us"] > 0
    assert times["fused_us"] >= max(step["end_us"] for step in found["schedule"]["timeline"])

    text = command(operator, *SMALL, target, f"--svg={tmp_path / 'lanes.svg'}")
    assert all(f"{section.capitalize()}\n" in text for section in SECTIONS)
    assert "Modelled, not measured" in text
    labels = {node.text for node in ElementTree.parse(tmp_path / "lanes.svg").iter()}
    assert {step["lane"] for step in found["schedule"]["timeline"]} <= labels


def test_it_says_which_core_serves_which_peer():
    found = explain("allgather_matmul", m=1024, k=512, n=256, ranks=4, target="a2", rank=1)
    assert found["interface"]["inputs"] == {"a": "bfloat16[256, 512]", "b": "bfloat16[512, 256]"}
    assert found["interface"]["results"] == ["bfloat16[1024, 256]", "bfloat16[1024, 512]"]
    sent_bytes = dict.fromkeys([0, 2, 3], 0)
    for lane in found["schedule"]["lanes"]:
        if lane["sends_to"]:
            ([peer], [work]) = lane["sends_to"], lane["work"]
            sent_bytes[peer] += work["written_bytes"]
    assert set(sent_bytes.values()) == {256 * 512 * 2}
    stages = found["memory"]["stages"]
    assert [(run["writers"], run["readers"]) for run in stages] == [([r], [1]) for r in (0, 2, 3)]


def test_the_flags_for_hosts_set_the_times():
    flags = {"m": 2048, "k": 1024, "n": 1024, "dtype": "f32", "hosts": 2}
    times = explain("matmul_allreduce", **flags, gflops=50, link_gbit_s=1)["performance"]
    loads_us = 2 * (2 * 1024 * 1024 * 4) / times["machine"]["load_bytes_per_s"] * 1e6
    assert times["matmul_us"] == pytest.approx(2 * 2048 * 1024 * 1024 / 50e3 + loads_us, rel=0.01)
    assert times["comm_us"] == pytest.approx(2048 * 1024 * 4 * 8 / 1e3, rel=0.02)
    assert times["matmul_us"] < times["fused_us"] < times["matmul_us"] + times["comm_us"] / 4


@pytest.mark.parametrize("target", ["a2", "a3"])
def test_a_large_models_communication_is_hidden(target):
    flags = {"m": 4096, "ranks": 8, "target": target, "no_verify": True}
    up = explain("allgather_matmul", k=8192, n=7168, **flags)
    down = explain("matmul_reduce_scatter", k=3584, n=8192, **flags)
    assert min(found["performance"]["overlap"] for found in (up, down)) > 0.9


@pytest.mark.parametrize("target", ["a2", "a3"])
@pytest.mark.parametrize(
    "operator", ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"]
)
def test_a_models_layers_at_2048_tokens(operator, target):
    found = explain(operator, model="llama3-70b", m=2048, ranks=8, target=target, no_verify=True)
    assert list(found["layers"]) == ["attention", "mlp"]
    assert min(layer["performance"]["overlap"] for layer in found["layers"].values()) >= 0.85


def test_the_verdict_comes_first(command):
    assert command("allgather_matmul", *SMALL, "--target=a2").startswith("Performance\n  Fusing ")
    table = command("matmul_allreduce", "--model=gpt2-xl", "--m=64", "--target=a3").splitlines()
    assert [row.split()[:: len(row.split()) - 1] for row in table[2:4]] == [
        ["attention", "passed"],
        ["mlp", "passed"],
    ]


def test_npus_on_several_servers(command):
    flags = {"m": 1024, "k": 4096, "ranks": 16, "hosts": 2, "target": "a2", "link_gbit_s": 10}
    found = explain("all_gather", **flags)
    assert found["topology"]["hosts"] == [list(range(8)), list(range(8, 16))]
    assert found["correctness"]["verdict"] == "passed"
    # Each rank sends its shard to 8 others through its own card.
    assert found["performance"]["comm_us"] == pytest.approx(8 * 64 * 4096 * 2 * 8 / 10e3, rel=0.1)
    assert "a RoCE card of 200 Gbit/s" in command("all_gather", *SMALL, "--target=a3", "--hosts=2")


@pytest.mark.parametrize("operator", shmem_ops.stats())
def test_empty_sizes(command, tmp_path, operator):
    for flag in ("--m=0", "--k=0", "--n=0"):
        text = command(operator, *SMALL, flag, "--target=a3", f"--svg={tmp_path / 'lanes.svg'}")
        assert "The verifier passed" in text


def test_a_type_has_both_of_its_spellings(command):
    short, long = (command("matmul_allreduce", *SMALL, f"--dtype={x}") for x in ("i8", "int8"))
    assert short == long


def test_a_verifier_that_would_not_fit_in_memory_is_skipped():
    found = explain("all_reduce", m=64, k=1024, ranks=64, hosts=64, threads=8)["correctness"]
    assert (found["verdict"], "GiB" in found["reason"]) == ("skipped", True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("allgather", "invalid choice: 'allgather'"),
        ("all_gather --m=-1", "'-1' is not a whole number"),
        ("all_gather --m=5", "--m is 5, but must be divisible by the 2 ranks"),
        ("alltoall_matmul --k=5", "--k is 5, but must be divisible"),
        ("all_gather --ranks=16 --target=a2", "--ranks is 16, but must be 1 to 8 on a2"),
        ("all_gather --rank=2", "--rank is 2, but must be 0 to 1"),
        ("all_gather --hosts=3", "--hosts is 3, but must be 1 to 2"),
        ("all_gather --threads=2 --target=a2", "--threads is for cpu, and not for a2"),
        ("all_gather --model=llama3-8b", "--model is for allgather_matmul"),
        ("matmul_allreduce --model=llama3-8b --k=8", "takes no --k, --n or --svg"),
        ("all_gather --bias", "and not for all_gather"),
        ("all_gather --workspace-mb=0", "--workspace-mb is 0"),
        ("all_gather --link-gbit-s=nan", "'nan' is not a rate"),
        ("all_reduce --dtype=int8 --target=a2", "would run serially"),
        ("matmul_allreduce --dtype=f32 --target=a3", "would run serially"),
        ("matmul_allreduce --m=1000000000", "too large"),
        ("matmul_allreduce --k=8 --n=8 --ranks=64 --comm-turn=256", "too large"),
        ("all_gather --m=2 --svg=/dev/null/lanes.svg", "/dev/null/lanes.svg"),
    ],
)
def test_a_bad_flag_is_named(command, capsys, arguments, complaint):
    with pytest.raises(SystemExit) as refusal:
        command(*arguments.split())
    assert complaint in f"{refusal.value} {capsys.readouterr().err}"


def test_a_thin_shape_of_too_many_tiles_is_refused():
    with pytest.raises(ValueError, match="too large"):
        explain("matmul_allreduce", m=1 << 34, k=1, n=1)


def test_a_long_row_without_a_matmul_has_no_tiles_to_count():
    found = explain("all_reduce", m=1, k=1 << 27, target="a2", no_verify=True)
    assert found["performance"]["fused_us"] > 0
    with pytest.raises(ValueError, match="too large"):
        explain("all_gather", m=1 << 30, k=1 << 20, ranks=1)


@pytest.mark.timely
def test_ctrl_c_ends_it():
    def body(_rank):
        (pressed := SharedEvent()).send(signal.SIGINT, after_s=0.2)
        with pressed.raises(None, KeyboardInterrupt, INTERRUPT_S):
            explain("matmul_allreduce", m=1 << 17, ranks=8, target="a3")

    ranks.run(1, body, init=False)


def test_a_plan_that_deadlocks_is_reported(command, monkeypatch, capsys, tmp_path):
    def deadlocked(question, native=shmem_ops._native.explain):
        answer = json.loads(native(question))
        answer["performance"] |= {"fused_us": None, "overlap": None, "speedup": 0.0}
        answer["correctness"] |= {"verdict": "failed", "reason": "a wait never ends"}
        return json.dumps(answer)

    monkeypatch.setattr(shmem_ops._native, "explain", deadlocked)
    with pytest.raises(SystemExit, match="1"):
        command("allgather_matmul", *SMALL)
    assert "FAILED the plans: a wait never ends" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="the plan deadlocks"):
        command("allgather_matmul", *SMALL, f"--svg={tmp_path / 'lanes.svg'}")
