"""Two hosts on one machine, and ways to damage the link between them."""

import contextlib
import ctypes
import itertools
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support.ranks import on_ranks

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_REC_PRIVATE = 0x4000 | 0x40000
_libc = ctypes.CDLL(None, use_errno=True)
_numbers = itertools.count()


class Loopback:
    """Hosts in name only, which anybody can make. `sizes` is how many ranks each has."""

    def __init__(self, *sizes):
        self.host_of = [host for host, size in enumerate(sizes) for _ in range(size)]
        self.world = len(self.host_of)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def enter(self, rank):
        """Moves the calling process to its host."""
        os.environ["SHMEM_OPS_HOST"] = f"host-{self.host_of[rank]}"


class Namespaces(Loopback):
    """Two network namespaces with a veth pair between them, which takes root."""

    @staticmethod
    def are_possible():
        probe = ["unshare", "--net", "--mount", "true"]
        has_tools = all(shutil.which(tool) for tool in ("ip", "tc", "unshare"))
        return has_tools and subprocess.run(probe, capture_output=True).returncode == 0

    def __enter__(self):
        self.names = [f"shmem-ops-{os.getpid()}-{next(_numbers)}" for _ in range(2)]
        with contextlib.ExitStack() as cleanup:
            for name in self.names:
                _run(f"ip netns add {name}")
                cleanup.callback(_run, f"ip netns delete {name}")
            self._add_link(cleanup)
            for number, name in enumerate(self.names, 1):
                _run(f"ip -n {name} address add 192.0.2.{number}/24 dev eth0")
                _run(f"ip -n {name} link set lo up")
                _run(f"ip -n {name} link set eth0 up")
            # Linux's default. BBR, which some kernels have instead, is erratic in short bursts.
            self.use_congestion_control("cubic")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _add_link(self, cleanup):
        _run(f"ip -n {self.names[0]} link add eth0 type veth peer eth0 netns {self.names[1]}")

    def enter(self, rank):
        with Path("/run/netns", self.names[self.host_of[rank]]).open() as namespace:
            _check(_libc.setns(namespace.fileno(), _CLONE_NEWNET))
        # UCX finds its devices in /sys, which shows those of the namespace that mounted it.
        _check(_libc.unshare(_CLONE_NEWNS))
        _check(_libc.mount(b"none", b"/", None, ctypes.c_ulong(_MS_REC_PRIVATE), None))
        _check(_libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None))
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        # It passes over a device whose carrier the kernel has yet to notice.
        while Path("/sys/class/net/eth0/operstate").read_text() != "up\n":
            time.sleep(0.02)

    def use_congestion_control(self, algorithm):
        """For connections that are yet to be made."""
        for name in self.names:
            _run(f"ip -n {name} route replace 192.0.2.0/24 dev eth0 congctl {algorithm}")

    def shape(self, bytes_per_s, mtu_bytes=1500, burst_bytes=None):
        """Limits each direction. An idle link saves up the burst: 80 KiB or half a millisecond."""
        burst_bytes = burst_bytes or max(80 << 10, int(bytes_per_s / 2000))
        for name in self.names:
            _run(f"ip -n {name} link set eth0 mtu {mtu_bytes}")
            limits = f"rate {int(bytes_per_s)}bps burst {burst_bytes} latency 100ms"
            _run(f"tc -n {name} qdisc replace dev eth0 root tbf {limits}")

    def cut(self):
        """Loses every packet without a word, as a broken switch would, by misaddressing it."""
        for name, peer in zip(self.names, (2, 1), strict=True):
            _run(f"ip -n {name} neighbour replace 192.0.2.{peer} lladdr 2:0:0:0:0:1 dev eth0")

    def restore(self):
        for name, peer in zip(self.names, (2, 1), strict=True):
            _run(f"ip -n {name} neighbour delete 192.0.2.{peer} dev eth0")

    def sent_bytes(self):
        """What the calling rank's host has sent so far."""
        return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


class DelayedNamespaces(Namespaces):
    """The same with a delay each way. It takes vde-switch and vde-wirefilter, and MTU 1500."""

    def __init__(self, *sizes, delay_ms):
        super().__init__(*sizes)
        self._delay_ms = delay_ms

    def _add_link(self, cleanup):
        switch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "switch")
        ends = [
            f"vde_switch --hub --tap eth0 --sock {switch}",
            f"wirefilter -v {switch}:tap://eth0 -d {self._delay_ms}",
        ]
        for name, command in zip(self.names, ends, strict=True):
            _run(f"ip -n {name} tuntap add eth0 mode tap")
            # Both end when their input does.
            words = f"ip netns exec {name} {command}".split()
            process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            cleanup.enter_context(process)
            cleanup.callback(process.terminate)
            while not (switch / "ctl").exists():
                assert process.poll() is None, f"{command} failed"
                time.sleep(0.02)


def tcp_sockets():
    """A copy of each of this process's TCP sockets, which is good until the next one."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(link.name))) as copy:
                    if copy.family != socket.AF_UNIX and copy.type == socket.SOCK_STREAM:
                        yield copy


def tcp_sent_bytes():
    """What this process has written to its open TCP sockets, each byte counted once."""
    total = 0
    for copy in tcp_sockets():
        # The kernel's `tcp_info` has `bytes_sent` and `bytes_retrans` here.
        info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
        sent, again = struct.unpack_from("QQ", info, 200)
        total += sent - again
    return total


def reset_connections(choose=lambda: True):
    """Resets those of this process's UCX connections that `choose` agrees to, and counts them."""
    unspecified, count = bytes(16), 0
    for copy in tcp_sockets():
        # We have UCX give its connections this option, and Gloo's do not have it.
        if copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT) == 1 and choose():
            count += _libc.connect(copy.fileno(), unspecified, len(unspecified)) == 0
            # That sent the peer a reset. This wakes our own end's reader, as a real one would.
            _libc.shutdown(copy.fileno(), socket.SHUT_RDWR)
    return count


def _run(command):
    subprocess.run(command.split(), check=True, timeout=30)


def _check(status):
    if status != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def require(condition, what):
    """CI must run everything, and others what they can."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this takes {what}")


def namespaces(*sizes):
    require(Namespaces.are_possible(), "root and iproute2")
    return Namespaces(*sizes)


def use_the_systems_ucx(monkeypatch):
    """It is older than the one that the other tests use."""
    require(any(Path("/usr/lib").glob("*/libucp.so.0")), "Debian's libucx0")
    monkeypatch.delenv("UCX_HOME_PATH", raising=False)


def on_hosts(hosts, body, **settings):
    with hosts:
        return on_ranks(hosts.world, body, enter=hosts.enter, **settings)
