"""A host with a real systemd, which sees nothing of this machine but /usr, read-only."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.rig import eventually, kill, require

ROOT = Path(__file__).parents[2]
PYTHON = "/usr/bin/python{}.{}".format(*sys.version_info)
"""A service user cannot run the tests' own Python, which may be in root's home."""
RELOAD = """
mkdir -p /run/fstab; rm -rf /run/fstab/*
/opt/fstab-generator /run/fstab{,,}
systemctl daemon-reload
"""
"""A host has no generators, so it does by hand what a reload would do with fstab."""

full_size = pytest.mark.skipif(not os.environ.get("NVSTORE_FULL_SIZE"), reason="NVSTORE_FULL_SIZE")

_PATH = "/usr/local/bin:/opt/nvstore/bin:/usr/sbin:/usr/bin:/sbin"
_FSTAB_GENERATOR = Path("/usr/lib/systemd/system-generators/systemd-fstab-generator")
_ALONE = "[Unit]\nDefaultDependencies=no\n"
_EMPTY_TARGETS = (
    *("sysinit", "basic", "local-fs", "local-fs-pre", "network", "network-online"),
    *("remote-fs", "remote-fs-pre", "umount"),
)
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/os-release": "ID=test\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n",
    **{f"etc/base/{name}.target": _ALONE for name in _EMPTY_TARGETS},
    "etc/base/multi-user.target": f"{_ALONE}Wants=systemd-journald.service\n",
    "etc/base/shutdown.target": f"{_ALONE}Wants=umount.target\nAfter=umount.target\n",
    "etc/base/systemd-journald.socket": f"""{_ALONE}[Socket]
ListenStream=/run/systemd/journal/stdout
ListenDatagram=/run/systemd/journal/socket
PassCredentials=yes
""",
    "etc/base/systemd-journald.service": f"""{_ALONE}Requires=systemd-journald.socket
After=systemd-journald.socket
[Service]
Type=notify
ExecStart=/usr/lib/systemd/systemd-journald
StandardOutput=null
FileDescriptorStoreMax=64
""",
}
_CHECKOUT = {
    "opt/nvstore/pyvenv.cfg": "home = /usr/bin\n",
    f"opt/nvstore/lib/{Path(PYTHON).name}/site-packages/nvstore.pth": (
        "/opt/source\n/opt/source/daemon\n/opt/source/client\n/opt/dependencies\n"
    ),
    "opt/nvstore/bin/nvstore": '#!/bin/sh\nexec "${0%/*}/python" -Pm nvstore_client.cli "$@"\n',
    "opt/nvstore/bin/nvstored": '#!/bin/sh\nexec "${0%/*}/python" -Pm nvstore_daemon.main "$@"\n',
}


class Host:
    """Unless it is `bare`, this checkout is installed at /opt/nvstore."""

    def __init__(self, name, bare=False):
        self.name = name
        self._bare = bare

    def __enter__(self):
        tools = ("/usr/lib/systemd/systemd", PYTHON, "unshare", "nsenter", "ip", "nbdinfo")
        require(os.geteuid() == 0 and all(map(shutil.which, tools)), f"root, and {tools}")
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            group = Path(tempfile.mkdtemp(prefix="nvstore-test-", dir=_own_control_group()))
            stack.callback(_remove_control_group, group)
            self._boot(directory, group, stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, script, **options):
        enter = ("nsenter", "-t", str(self.pid), "-m", "-p", "-n", "-u", "-i")
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*enter, "/bin/bash", "-euc", script]
        return subprocess.Popen(command, env={"PATH": _PATH}, text=True, **pipes | options)

    def run(self, script, status=0):
        """Return all that it printed."""
        process = self.start(script, stderr=subprocess.STDOUT)
        output, _ = process.communicate()
        assert status in (None, process.returncode), f"{script}\n{output}\n{self._tail()}"
        return output

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def write(self, inside, text):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def show(self, unit, name):
        return self.run(f"systemctl show --value -p {name} {shlex.quote(unit)}").strip()

    def journal(self, *matches):
        lines = self.run(f"journalctl -q -o json {shlex.join(matches)}").splitlines()
        return [json.loads(line) for line in lines]

    def _tail(self):
        return self.start("journalctl -q -n 40").communicate()[0]

    def _boot(self, directory, group, stack):
        files, binds = directory / "files", []
        for name, text in (_FILES | ({} if self._bare else _CHECKOUT)).items():
            (files / name).parent.mkdir(parents=True, exist_ok=True)
            (files / name).write_text(text)
            (files / name).chmod(0o755 if "/bin/" in name else 0o644)
        (files / "opt").mkdir(exist_ok=True)
        shutil.copy(_FSTAB_GENERATOR, files / "opt/fstab-generator")
        if not self._bare:
            (files / "opt/nvstore/bin/python").symlink_to(PYTHON)
            binds = [ROOT, "/opt/source", sysconfig.get_path("purelib"), "/opt/dependencies"]
        (directory / "root").mkdir()
        in_group = ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group)
        fresh = ("--pid", "--mount", "--cgroup", "--net", "--ipc", "--uts", "--kill-child")
        boot = (Path(__file__).with_name("boot.sh"), directory / "root", files, self.name, *binds)
        log = directory / "boot.log"
        with log.open("w") as output:
            parent = subprocess.Popen(
                [*in_group, "setpriv", "--pdeathsig", "KILL", "unshare", *fresh, *boot],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stack.callback(parent.wait)
        stack.callback(parent.kill)

        def first_process():
            assert parent.poll() is None, log.read_text()
            children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            # Until it has become systemd, its root is still this machine's.
            return [p for p in children if Path(f"/proc/{p}/comm").read_text() == "systemd\n"]

        self.pid = int(eventually(first_process)[0])
        stack.callback(kill, self.pid)
        eventually(self.path("/run/systemd/private").exists)
        self.run("systemctl start systemd-journald.service")


def join(hub, spoke, network):
    """Link two hosts, as NETWORK.1 and NETWORK.2. The hub forwards between its links."""
    link = "to" + network.rpartition(".")[2]
    veth = ("type", "veth", "peer", "name", link, "netns", str(spoke.pid))
    in_hub = ("nsenter", "-t", str(hub.pid), "-n")
    subprocess.run([*in_hub, "ip", "link", "add", link, *veth], check=True)
    subprocess.run([*in_hub, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"], check=True)
    for number, host in enumerate((hub, spoke), 1):
        host.run(f"ip address add {network}.{number}/24 dev {link}; ip link set {link} up")
    spoke.run(f"ip route replace default via {network}.1")


def _own_control_group():
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    tops = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    require(tops and os.access(tops[0], os.W_OK), "a writable cgroup2 hierarchy")
    return Path(tops[0] + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


def _remove_control_group(group):
    eventually(lambda: "populated 0" in (group / "cgroup.events").read_text())
    for directory, _, _ in os.walk(group, topdown=False):
        os.rmdir(directory)
