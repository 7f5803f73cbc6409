"""Which UCX a group uses, and what it leaves alone in the process."""

import ctypes
import os
import re
import socket
from pathlib import Path

import torch.distributed as dist

from support import network
from support.faults import good_call
from support.network import Loopback, on_hosts


def loaded(name):
    return re.search(rf"/\S*{name}\.so\S*", Path("/proc/self/maps").read_text())[0]


def listener_ports():
    listens = (socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    return {copy.getsockname()[1] for copy in network.tcp_sockets() if copy.getsockopt(*listens)}


def test_a_child_keeps_the_programs_sockets_and_none_of_ours():
    def body(_rank):
        older = listener_ports()
        good_call()
        ours = listener_ports() - older
        # One for each direction, however many peers there are.
        assert len(ours) == 2
        server = socket.create_server(("127.0.0.1", 0))
        own = [server, socket.create_connection(server.getsockname()), server.accept()[0]]
        for one in own:
            # As UCX's are.
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, 1)
            one.set_inheritable(True)
        ports = [one.getsockname()[1] for one in own]
        # Another group marks its new sockets to close on exec.
        good_call(dist.new_group())
        assert all(one.get_inheritable() for one in own)
        if (child := os.fork()) == 0:
            marked = (socket.IPPROTO_TCP, socket.TCP_SYNCNT)
            left = [x.getsockname()[1] for x in network.tcp_sockets() if x.getsockopt(*marked) == 1]
            os._exit(sorted(left) != sorted(ports) or bool(ours & listener_ports()))
        assert os.waitpid(child, 0)[1] == 0

    on_hosts(Loopback(2, 1), body)


def test_another_user_of_ucx_keeps_its_log(capfd):
    def body(_rank):
        good_call()
        libucs = ctypes.CDLL(loaded("libucs"))
        libucs.ucs_close_fd(ctypes.byref(ctypes.c_int(987654)))
        libucs.ucs_log_flush()

    on_hosts(Loopback(1, 1), body)
    assert capfd.readouterr().out.count("failed to close fd 987654") == 2


def test_settings_under_which_ucx_must_queue_still_work():
    def body(_rank):
        os.environ["UCX_TCP_TX_SEG_SIZE"] = "8k"
        good_call()

    on_hosts(Loopback(1, 1), body)
