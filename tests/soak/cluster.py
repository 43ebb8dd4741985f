"""Real daemons and mounts, each host in a network namespace, set up as docs/setup.md says."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from nvstore.api.places import find_mounts
from nvstore_client.fuse import mounting
from tests.login.issuers import AUDIENCE, ScriptedIssuer
from tests.rig import NVSTORE, eventually
from tests.soak.library import DISK_BYTES
from tests.soak.network import SWITCH, Network

CLIENTS = ("client1", "client2")
VOLUMES = ("copied", "coded")
DEVICE_BYTES = 256 << 20

_NVSTORED = (sys.executable, "-P", "-m", "nvstore_daemon.main")
_COMMAND_S = 180
_ISSUER = """
[[issuer]]
url = "{url}"
audience = "{audience}"
lifetime = "3m"

[[issuer.rule]]
subjects = ["*"]
volumes = ["batches"]
subdir = "/{{sub}}"
uid = 1000
rights = "write"
"""


class Cluster:
    """Its processes are `meta`, `node1` and so on, and mounts such as `client1-coded`.

    The second client's mounts have `writeback`. Every second node has joined by invitation, with an
    encrypted drive, and the others share the cluster key.
    """

    upkeep = 'repair_after = "2s"\nscrub_every = "1m"\n'
    device_bytes = DEVICE_BYTES
    joining = slice(1, None, 2)

    def __init__(self, directory, nodes, code):
        self.directory, self._code = directory, code
        self.nodes = [f"node{number + 1}" for number in range(nodes)]
        self.joined = self.nodes[self.joining]
        self.daemons = ["meta", *self.nodes]
        self.hosts = [*self.daemons, *CLIENTS]
        self.mounts = [f"{client}-{volume}" for client in CLIENTS for volume in VOLUMES]
        self.processes = {}
        self.environment = os.environ | {"NVSTORE_CLUSTER": str(directory / "cluster.toml")}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.network = stack.enter_context(Network(self.hosts))
            self._issuers = stack.enter_context(contextlib.ExitStack())
            stack.callback(self._tear_down)
            self._start_daemons()
            self.prepare()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, *arguments, check=True, on=SWITCH):
        """Run `nvstore`, by default on the switch, which no partition cuts off."""
        result = subprocess.run(
            self.network.on(on, *NVSTORE, *arguments),
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_S,
            check=False,
        )
        assert not (check and result.returncode), f"{arguments}: {result.stdout}{result.stderr}"
        return result

    def ask(self, *arguments, check=True):
        return json.loads(self.run(*arguments, "--json", check=check).stdout)

    def image(self, node):
        return self.directory / f"{node}.img"

    def format(self, node):
        self.image(node).unlink(missing_ok=True)
        options = ("--size", self.device_bytes, *["--encrypt"] * (node in self.joined))
        return self.ask("device", "format", self.image(node), *options)["id"]

    def start(self, *daemons):
        for name in daemons:
            role = "meta" if name == "meta" else "storage"
            config = f"{name}/storage.toml" if name in self.joined else f"{name}.toml"
            self._spawn(name, name, *_NVSTORED, role, "--config", self.directory / config)

    def mount(self, *names):
        for name in names:
            client, volume = name.split("-")
            (self.directory / name).mkdir(exist_ok=True)
            mode = ",writeback" * (client == CLIENTS[1])
            options = ("--foreground", "-o", f"connect_timeout=60{mode}")
            self._spawn(name, client, *NVSTORE, "mount", volume, self.directory / name, *options)
        eventually(lambda: self._mounted().issuperset(names), 60)

    def kill(self, *names):
        for name in names:
            process = self.processes.pop(name)
            process.kill()
            process.wait()
            if name in self._mounted():
                mounting.detach(self.directory / name, lazy=True)

    def await_nodes(self):
        """The server may still believe in a daemon that has died, but a check asks each."""

        def all_answer():
            result = self.run("fsck", "--json", check=False)
            return result.stdout and not json.loads(result.stdout)["unchecked"]

        eventually(all_answer, 60)

    def casualties(self):
        """Return the processes that have ended by themselves, or reported a bug of their own."""
        ended = {name for name, process in self.processes.items() if process.poll() is not None}
        logs = self.directory.glob("*.log")
        return ended | {log.stem for log in logs if b"Traceback" in log.read_bytes()}

    def prepare(self):
        for volume in ("copied", "batches"):
            self.run("volume", "create", volume, "--copies", 2)
        for volume in ("coded", "saves"):
            self.run("volume", "create", volume, "--ec", self._code)
        self.run("volume", "create", "disk", "--block", "--size", DISK_BYTES)
        self._log_in()
        self.mount(*self.mounts)

    def _log_in(self):
        """Its token outlasts any outage, and is renewed about once a minute."""
        issuer = self._issuers.enter_context(self.network.call_on("meta", ScriptedIssuer))
        with (self.directory / "meta.toml").open("a") as config:
            config.write(_ISSUER.format(url=issuer.url, audience=AUDIENCE))
        self.kill("meta")
        self.start("meta")
        self.await_nodes()
        (identity := self.directory / "identity").write_text(issuer.sign())
        self.run("token", "login-file", "--output", public := self.directory / "public.toml")
        options = ("--identity-token", identity, "--output", self.directory / "login.toml")
        self.run("--cluster", public, "login", "batches", *options)

    def _start_daemons(self):
        self.run("cluster", "init", "--meta", self.network.addresses["meta"])
        with (self.directory / "meta.toml").open("a") as config:
            config.write(self.upkeep)
        self.start("meta")
        if self.joined:
            eventually(lambda: not self.run("node", "list", check=False).returncode, 60)
            invitation = ("--output", self.directory / "invitation")
            self.run("node", "invite", "--uses", len(self.joined), *invitation)
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._configure, self.nodes))
        self.start(*self.nodes)
        eventually(lambda: self.ask("status", check=False).get("devices_up") == len(self.nodes), 60)
        self.device_ids = {one["node"]: one["id"] for one in self.ask("device", "list")}

    def _configure(self, node):
        if node in self.joined:
            with self.image(node).open("wb") as blank:
                blank.truncate(self.device_bytes)
            options = ("--name", node, "--encrypt", "--output", self.directory / node, "--yes")
            drive = ("--device", self.image(node))
            self.run("node", "join", self.directory / "invitation", *drive, *options, on=node)
        else:
            self.format(node)
            config = f'node = "{node}"\ndevices = "{self.image(node).name}"\n'
            (self.directory / f"{node}.toml").write_text(config)

    def _tear_down(self):
        self.kill(*self.processes)
        for node in self.nodes:
            self.image(node).unlink(missing_ok=True)

    def _mounted(self):
        places = (mount.directory for mount in find_mounts())
        return {place.name for place in places if place.parent == self.directory}

    def _spawn(self, name, host, *command):
        with (self.directory / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                self.network.on(host, *command),
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
