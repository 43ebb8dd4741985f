"""Hosts as network namespaces on one bridge, which nothing outside them can reach."""

import contextlib
import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

SWITCH = "switch"

_NOBODY = "02:00:00:00:00:ff"


class Network:
    """A namespace has no name, and lasts only as long as its processes: none is left behind."""

    def __init__(self, hosts):
        self.addresses = {host: f"10.0.0.{n}" for n, host in enumerate((SWITCH, *hosts), 1)}
        self._keepers = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for host in self.addresses:
                self._keepers[host] = stack.enter_context(_keep_namespace())
                self._wire(host)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def on(self, host, *command):
        """Return the command as run there. It still sees this machine's files and mounts."""
        return ["nsenter", f"--net=/proc/{self._keepers[host].pid}/ns/net", *map(str, command)]

    def call_on(self, host, function):
        """The sockets that it opens are that host's. Only its own thread moves there."""

        def call():
            with open(f"/proc/{self._keepers[host].pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    @contextlib.contextmanager
    def cut(self, host, others):
        """Packets between them vanish, with no error to the sender."""
        pairs = [pair for other in others for pair in ((host, other), (other, host))]
        for near, far in pairs:
            self._ip(near, f"neigh replace {self.addresses[far]} dev eth0 lladdr {_NOBODY}")
        try:
            yield
        finally:
            for near, far in pairs:
                self._ip(near, f"neigh flush to {self.addresses[far]} nud permanent")

    def shape(self, host, rate):
        """Limit its link in both directions, each of which is shaped where it is sent."""
        for sender, link in ((host, "eth0"), (SWITCH, host)):
            rule = f"tc qdisc add dev {link} root tbf rate {rate} burst 256kb latency 50ms"
            subprocess.run(self.on(sender, *rule.split()), check=True)

    def _wire(self, host):
        if host == SWITCH:
            self._ip(SWITCH, "link add eth0 address 02:00:00:00:00:01 type bridge")
        else:
            pair = f"link add {host} type veth peer name eth0 netns {self._keepers[host].pid}"
            self._ip(SWITCH, pair, f"link set {host} master eth0 up")
        address = f"address add {self.addresses[host]}/24 dev eth0"
        self._ip(host, address, "link set eth0 up", "link set lo up")

    def _ip(self, host, *commands):
        script = "\n".join(commands)
        subprocess.run(self.on(host, "ip", "-batch", "-"), input=script, text=True, check=True)


@contextlib.contextmanager
def _keep_namespace():
    command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        # Until it speaks, it may still be in this machine's own namespace.
        assert keeper.stdout.readline(), "cannot make a network namespace"
        yield keeper
