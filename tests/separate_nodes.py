"""Two Ray nodes as on two machines: each has its own network, host name, temporary folder and /dev/shm.

One veth pair joins them, and there is no other route. It needs `unshare`, `nsenter` and the rights that
.ci/loopback gives. A node is this file run as a script, which makes the calls that it reads from its input.
"""

import ctypes
import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

NAMESPACES = ["--net", "--mount", "--uts"]
HEAD_CPUS, OTHER_CPUS = 3, 2
LINK = b"cable"  # on both nodes
HOSTS = {f"node-{number}": f"10.77.0.{number}" for number in range(1, 20)}
ADDRESS = f"{HOSTS['node-1']}:6379"
RAY_SETTINGS = {
    # Or Ray looks for a route to a public DNS server to find its own address. Each node is told its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A silent node is given up after about 12 seconds, and not 60.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
    "RAY_enable_worker_prestart": "0",  # a run's workers have their own variables, and could not use those
    "RAY_prestart_worker_first_driver": "0",
}


def can_make_nodes():
    tools = shutil.which("unshare") and shutil.which("nsenter")
    return bool(tools) and subprocess.run(["unshare", *NAMESPACES, "true"]).returncode == 0


class Node:
    def __init__(self, name, temporary):
        self.name, self.address = name, HOSTS[name]
        on_loopback = ("GLOO_SOCKET_IFNAME", "VLLM_HOST_IP")  # the product must find the interface itself
        self.environment = {key: value for key, value in os.environ.items() if key not in on_loopback}
        self.environment |= {**RAY_SETTINGS, "TMPDIR": temporary, "RAY_TMPDIR": temporary}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = ["unshare", *NAMESPACES, sys.executable, __file__]
        self._process = subprocess.Popen(command, env=self.environment, **pipes)
        self.pid = self._process.pid
        self.call(prepare, name, temporary)

    def call(self, function, *arguments):
        print(json.dumps([function.__name__, *arguments]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, f"{function.__name__} failed on {self.name}"
        return json.loads(reply)

    def start(self, command, **options):
        inside = ["nsenter", f"--target={self.pid}", *NAMESPACES, *map(str, command)]
        return subprocess.Popen(inside, env=self.environment, **options)

    def stop(self):
        for process in [*psutil.Process(self.pid).children(recursive=True), self._process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.communicate()


class Cluster:
    """`temporary` is an empty folder with a short path. Each node sees a file system of its own there."""

    def __init__(self, temporary):
        self._temporary, self._names = temporary, iter(HOSTS)
        self.head, self.other = (Node(next(self._names), temporary) for _ in range(2))

    def start(self):
        self.head.call(add_link, self.other.pid)
        for node, cpus in ((self.head, HEAD_CPUS), (self.other, OTHER_CPUS)):
            node.call(connect, node.address)
            node.call(start_ray, node.address, cpus)

    def replace_other(self):
        """Plug the other node's cable into a new machine, which has a new address."""
        old, self.other = self.other, Node(next(self._names), self._temporary)
        old.call(move_link, self.other.pid)
        old.stop()
        self.other.call(connect, self.other.address)
        self.other.call(start_ray, self.other.address, OTHER_CPUS)

    def stop(self):
        self.other.stop()
        self.head.stop()


# What follows runs on a node.

SIOCGIFFLAGS, SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK, IFF_UP = 0x8913, 0x8914, 0x8916, 0x891C, 1
RTM_NEWLINK, NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 16, 1, 4, 0x400
IFLA_IFNAME, IFLA_LINKINFO, IFLA_NET_NS_PID, IFLA_INFO_KIND, IFLA_INFO_DATA, VETH_INFO_PEER = (
    3,
    18,
    19,
    1,
    2,
    1,
)
ANY_LINK = bytes(16)  # an ifinfomsg that leaves all to the attributes after it
MS_BIND = 0x1000
_held = []


def prepare(name, temporary):
    for folder in (temporary, "/dev/shm"):
        _mount("tmpfs", folder, 0)
    hosts = Path(temporary, "hosts")
    known = {"localhost": "127.0.0.1", **HOSTS}  # torch's store looks them up in their IPv6 form
    hosts.write_text("".join(f"{ip} {host}\n::ffff:{ip} {host}\n" for host, ip in known.items()))
    _mount(hosts, "/etc/hosts", MS_BIND)
    socket.sethostname(name)
    set_link(up=True, name=b"lo")


def _mount(source, target, flags):
    mount = ctypes.CDLL(None, use_errno=True).mount
    if mount(os.fsencode(source), os.fsencode(target), b"tmpfs", ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def _interface(request, name, value=b""):
    with socket.socket() as handle:
        return fcntl.ioctl(handle, request, struct.pack("16s24s", name, value))[16:]


def set_link(*, up, name=LINK):
    _interface(SIOCSIFFLAGS, name, struct.pack("H", IFF_UP * up))


def is_connected():
    return bool(struct.unpack_from("H", _interface(SIOCGIFFLAGS, LINK))[0] & IFF_UP)


def connect(address):
    for request, value in ((SIOCSIFADDR, address), (SIOCSIFNETMASK, "255.255.255.0")):
        _interface(request, LINK, struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(value)))
    set_link(up=True)


def _attribute(kind, value):
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _link(pid):
    """The link's end in that process's network."""
    name = _attribute(IFLA_IFNAME, LINK + b"\0")
    return ANY_LINK + name + _attribute(IFLA_NET_NS_PID, struct.pack("I", pid))


def _ask_kernel(body, flags=0):
    """As `ip link` does, which not every machine has."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        flags |= NLM_F_REQUEST | NLM_F_ACK
        kernel.send(struct.pack("IHHII", 16 + len(body), RTM_NEWLINK, flags, 0, 0) + body)
        if error := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(error, os.strerror(error))


def add_link(pid):
    peer = _attribute(IFLA_INFO_DATA, _attribute(VETH_INFO_PEER, _link(pid)))
    kind = _attribute(IFLA_LINKINFO, _attribute(IFLA_INFO_KIND, b"veth") + peer)
    _ask_kernel(ANY_LINK + _attribute(IFLA_IFNAME, LINK + b"\0") + kind, NLM_F_CREATE)


def move_link(pid):
    _ask_kernel(_link(pid))


def start_ray(address, cpus):
    import ray
    from ray._private.node import Node as RayNode
    from ray._private.parameter import RayParams

    RayNode.start_api_server = lambda *_, **__: None  # it would ask a cloud's metadata address where it runs
    host, port = ADDRESS.split(":")
    options = RayParams(
        node_ip_address=address,
        num_cpus=cpus,
        object_store_memory=200 * 2**20,
        node_manager_port=0,
        dashboard_agent_listen_port=None,
        no_monitor=True,
        include_log_monitor=False,
        **({"gcs_server_port": int(port)} if address == host else {"gcs_address": ADDRESS}),
    )
    RayNode(options, head=address == host)
    if address == host:
        ray.init(address=ADDRESS, log_to_driver=False)


def leave_free(head_cpus):
    """Wait until earlier runs have left both nodes, and reserve all but so many of the head's CPUs."""
    import ray

    while _held:
        ray.util.remove_placement_group(_held.pop())
    while ray.available_resources().get("CPU") != HEAD_CPUS + OTHER_CPUS:  # or the test times out
        time.sleep(0.1)
    if cpus := HEAD_CPUS - head_cpus:
        _held.append(ray.util.placement_group([{"CPU": cpus, "node:__internal_head__": 0.01}]))
        assert _held[0].wait(60)


def attempts_to_leave():
    """The kernel counts each attempt to reach an address that has no route."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for request in sys.stdin:
        called, *given = json.loads(request)
        print(json.dumps(globals()[called](*given)), file=replies, flush=True)
