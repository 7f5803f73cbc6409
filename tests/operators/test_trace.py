"""SHMEM_OPS_TRACE."""

import json
import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import on_twin, ranks


def read(path):
    """Each rank's events, by the name of their track. The file has no closing bracket."""
    events = json.loads(path.read_text().rstrip(",\n") + "]")
    names = {(e["name"], e["tid"]): e["args"].get("name") for e in events if e["ph"] == "M"}
    tracks = {}
    for event in (event for event in events if event["ph"] != "M"):
        rank = int(names["process_name", event["pid"]].split()[1])
        track = names["thread_name", event["tid"]]
        tracks.setdefault(rank, {}).setdefault(track, []).append(event)
    return tracks


def multiply(_rank=None):
    shmem_ops.allgather_matmul(torch.ones(600, 64), torch.ones(64, 256))
    ranks.assert_all_fused()


def test_one_file_has_all_ranks_and_lanes_on_one_clock(tmp_path):
    ranks.run(3, lambda _: [multiply(), multiply()], env={"TRACE": tmp_path / "new"}, threads=2)
    (path,) = (tmp_path / "new").iterdir()
    tracks = read(path)
    assert sorted(tracks) == [0, 1, 2]
    for rank, own in tracks.items():
        calls = own.pop("calls")
        assert [event.get("name") for event in calls] == ["allgather_matmul", None] * 2
        assert "float32[600, 64]" in calls[0]["args"]["call"]
        steps = [event for lane in own.values() for event in lane]
        tiles = [event["args"] for event in steps if event["name"] == "matmul"]
        assert sum(tile["rows"] * tile["cols"] for tile in tiles) == 2 * 1800 * 256
        for lane in own.values():
            edges_us = [time for e in lane for time in (e["ts"], e["ts"] + e["dur"])]
            edges_us = [calls[0]["ts"], *edges_us, calls[-1]["ts"]]
            assert edges_us == sorted(edges_us)
        for peer in set(tracks) - {rank}:
            theirs = [event for lane in tracks[peer].values() for event in lane]
            sent_us = min(e["ts"] for e in theirs if e.get("name") == f"signal (rank {rank})")
            seen_us = min(e["ts"] + e["dur"] for e in steps if e["name"] == f"wait (rank {peer})")
            assert sent_us <= seen_us


def test_each_run_has_one_file_whatever_its_groups(tmp_path):
    def body(_):
        multiply()
        dist.destroy_process_group()
        ranks.init_group("again")
        multiply()

    for _ in range(2):
        ranks.run(2, body, env={"TRACE": tmp_path})
    paths = sorted(tmp_path.iterdir())
    assert [path.name[-7:] for path in paths] == ["-1.json", "-2.json"]
    assert [len(own["calls"]) for path in paths for own in read(path).values()] == [4] * 4


def test_it_shows_the_call_in_which_a_rank_died(tmp_path):
    def body(rank):
        multiply()
        if rank == 0:
            (path,) = tmp_path.iterdir()
            while path.read_text().count('"name":"all_reduce"') == 0:
                os.sched_yield()
            (name,) = [line for line in path.read_text().splitlines() if "rank 1 of 2" in line]
            os.kill(int(name.split("pid ")[1].split(")")[0]), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1"):
            # More than its stages hold, so that rank 1 cannot have done its part already.
            shmem_ops.all_reduce(torch.ones(1 << 23))

    ranks.run(2, body, env={"TRACE": tmp_path}, killed=[1], deadline_s=30)
    tracks = read(*tmp_path.iterdir())
    assert [event["ph"] for event in tracks[1]["calls"]] == ["B", "E", "B"]
    assert tracks[1]["cube 0"]
    assert "rank 1" in tracks[0]["calls"][-1]["args"]["error"]


def test_a_folder_that_cannot_be_written_is_an_error_on_every_rank(tmp_path):
    def body(_):
        with pytest.raises(RuntimeError, match=r"SHMEM_OPS_TRACE is .*file/x.*Not a directory"):
            multiply()

    (tmp_path / "file").touch()
    ranks.run(2, body, env=lambda rank: {"TRACE": tmp_path / "file" / "x"} if rank else {})


def test_a_full_disk_ends_the_trace_and_not_the_program(tmp_path, capfd):
    def body(_):
        multiply()
        (path,) = tmp_path.iterdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size,) * 2)
        multiply()
        multiply()

    ranks.run(1, body, env={"TRACE": tmp_path})
    assert capfd.readouterr().err.count("ends here: File too large") == 1
    assert len(read(*tmp_path.iterdir())[0]["calls"]) == 2


def test_npu_calls_are_traced_as_the_host_sees_them(tmp_path):
    def body(_):
        shmem_ops.all_gather(torch.ones(8))
        ranks.assert_all_fused()

    on_twin.run(2, body, env={"TRACE": tmp_path})
    for own in read(*tmp_path.iterdir()).values():
        assert list(own) == ["calls"]
        assert own["calls"][-2]["name"] == "all_gather"


@pytest.mark.parametrize(
    ("value", "made"), [("0", []), ("False", []), ("~/traces", ["home/traces"])]
)
def test_off_and_the_home_folder_are_understood(tmp_path, value, made):
    def body(_rank):
        os.chdir(tmp_path)
        os.environ["HOME"] = str(tmp_path / "home")
        shmem_ops.all_reduce(torch.ones(3))

    ranks.run(1, body, env={"TRACE": value})
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert sorted({str(path.parent.relative_to(tmp_path)) for path in files}) == made
    assert bool(list(tmp_path.iterdir())) == bool(made)
