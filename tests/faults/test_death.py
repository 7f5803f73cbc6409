"""A rank's death is reported at once, by name, and leaves nothing behind."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import ranks
from support.faults import SharedEvent, assert_broken, good_call, long_call, open_handles

HOUR_S = 3600


def start_anew(survivors, rank):
    dist.destroy_process_group()
    assert open_handles() == []
    os.environ.update(TEST_RANK=str(survivors.index(rank)), TEST_WORLD=str(len(survivors)))
    ranks.init_group("second")
    good_call()


def keep_calling():
    x = torch.ones(1 << 20)
    while True:
        assert shmem_ops.all_reduce(x)[::4099].eq(dist.get_world_size()).all()


@pytest.mark.timely
@pytest.mark.parametrize("init", [ranks.init_group, ranks.init_tcp_group])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("when", ["before its first call", "between calls", "in a call"])
def test_the_survivors_name_it_and_can_start_anew(when, victim, init):
    death, ready = SharedEvent(), [SharedEvent() for _ in range(3)]

    def body(rank):
        init(timeout_s=HOUR_S)
        if when != "before its first call":
            good_call()
        ready[rank].mark()
        for moment in ready:
            moment.wait()
        if rank == victim:
            death.die(after_s=0.1 if when == "in a call" else 0)
        with death.raises(f"shmem.all_reduce: .*rank {victim} .*died"):
            keep_calling()
        assert_broken(f"rank {victim} ")
        start_anew([r for r in range(3) if r != victim], rank)
        ranks.assert_all_fused()

    before = set(os.listdir("/dev/shm"))
    ranks.run(3, body, init=False, killed={victim}, deadline_s=30)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "shmem" in name]


@pytest.mark.timely
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("topic", ["peer_info", "outcome"])
@pytest.mark.parametrize("published", [False, True])
def test_at_each_step_of_connecting(victim, topic, published, monkeypatch):
    death, publish = SharedEvent(), shmem_ops._runtime.store.GroupStore.set

    def die_instead(store, key, value):
        if published or not key.startswith(topic):
            publish(store, key, value)
        if key.startswith(topic):
            death.die()

    def body(rank):
        if rank == victim:
            monkeypatch.setattr(shmem_ops._runtime.store.GroupStore, "set", die_instead)
        with death.raises(f"rank {victim} died"):
            good_call()
        assert_broken(f"rank {victim} died")

    ranks.run(3, body, timeout_s=HOUR_S, killed={victim}, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("connected", [False, True])
def test_a_late_rank_blames_the_dead_one_and_not_one_that_gave_up(connected):
    death, gave_up = SharedEvent(), SharedEvent()

    def body(rank):
        if connected:
            good_call()
        dist.barrier()
        if rank == 2:
            time.sleep(0.2)
            death.die()
        if rank == 0:
            gave_up.wait()
        with death.raises("^shmem.matmul_reduce_scatter: rank 2 died"):
            good_call()
        gave_up.mark()

    ranks.run(3, body, timeout_s=HOUR_S, killed={2}, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("threads", [1, 2])
def test_during_a_long_computation(threads):
    death = SharedEvent()

    def body(rank):
        good_call()
        if rank == 1:
            death.die(after_s=0.5)
        with death.raises("rank 1 died"):
            long_call()

    ranks.run(2, body, threads=threads, timeout_s=HOUR_S, killed={1}, deadline_s=30)


@pytest.mark.timely
def test_on_the_serial_path():
    death = SharedEvent()

    def body(rank):
        with ranks.expect_path("serial"):
            good_call()
            if rank == 1:
                death.die(after_s=0.1)
            with death.raises("rank 1 died"):
                keep_calling()
            assert_broken("rank 1 died")

    ranks.run(3, body, env={"BACKEND": "serial"}, timeout_s=HOUR_S, killed={1}, deadline_s=30)


@pytest.mark.timely
def test_groups_without_the_dead_rank_go_on():
    death = SharedEvent()

    def body(rank):
        pair = dist.new_group([0, 2])
        good_call()
        if rank == 1:
            death.die()
        with death.raises("rank 1 died"):
            good_call()
        good_call(pair)

    ranks.run(3, body, killed={1}, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("connected", [False, True])
def test_a_rank_that_destroys_the_group_instead_of_calling(connected):
    left = SharedEvent()

    def body(rank):
        group = dist.new_group()
        if connected:
            good_call(group)
        dist.barrier()
        if rank == 1:
            left.mark()
            dist.destroy_process_group(group)
        else:
            with left.raises("rank 1 .*destroyed the group"):
                good_call(group)
        good_call()

    ranks.run(2, body, timeout_s=HOUR_S, deadline_s=30)


def test_an_earlier_group_in_the_same_store_is_not_taken_for_this_one():
    def body(rank):
        good_call()
        dist.barrier()
        # As after a restart: rank 1's closed socket is on record, and it is slow to come back.
        shmem_ops._native.release(None)
        dist.barrier()
        time.sleep(0.8 * rank)
        shmem_ops._runtime.groups._register(dist.group.WORLD)
        good_call()

    ranks.run(2, body, deadline_s=30)


@pytest.mark.timely
def test_a_rank_that_has_done_its_part_may_die():
    death = SharedEvent()

    def body(rank):
        good_call()
        if rank == 0:
            # Rank 1 is stopped in the call, with its rows sent, until rank 0 has come and gone.
            peer = death.wait()
            time.sleep(0.3)
            os.kill(peer, signal.SIGSTOP)
            assert shmem_ops.all_gather(torch.tensor([0])).tolist() == [0, 1]
            if os.fork() == 0:
                time.sleep(0.3)
                os.kill(peer, signal.SIGCONT)
                os._exit(0)
            death.die()
        death.mark()
        assert shmem_ops.all_gather(torch.tensor([1])).tolist() == [0, 1]

    ranks.run(2, body, killed={0}, deadline_s=30)
