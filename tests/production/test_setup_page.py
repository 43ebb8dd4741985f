"""A new operator runs the commands of docs/setup.md, and nothing else, on four bare hosts."""

import contextlib
import json
import re
import subprocess
import time

import pytest

from tests.production.host import RELOAD, ROOT, Host, full_size, join
from tests.rig import eventually

pytestmark = [full_size, pytest.mark.timeout(900)]

NAMES = ("meta1", "store1", "store2", "gpu1")
# The hosts run no sshd. These note what to do, and the test does it from outside.
REMOTE = """
ssh() { echo "REMOTE ssh $*"; }
scp() { echo "REMOTE scp $*"; }
"""


def test_the_page_makes_a_cluster_that_boots_in_any_order(plug_in, tmp_path):
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(Host("switch", bare=True))
        hosts = {name: stack.enter_context(Host(name, bare=True)) for name in NAMES}
        table = "".join(f"10.77.{number}.2 {name}\n" for number, name in enumerate(NAMES))
        for number, host in enumerate(hosts.values()):
            join(switch, host, f"10.77.{number}")
            host.write("/etc/hosts", table)
        meta1, store1, store2, gpu1 = hosts.values()
        for host in (store1, store2):
            plug_in(host, "/dev/nvme0n1")

        page = (ROOT / "docs/setup.md").read_text()
        for where, script in re.findall(r"```sh\n# on (.*)\n([^`]*)```", page):
            if where == "the build machine":
                script = script.replace("/tmp/nvstore-wheels", str(tmp_path / "nvstore-wheels"))
                said = subprocess.check_output(
                    ["bash", "-ec", REMOTE + script], cwd=ROOT, text=True
                )
                act_remotely(said, "", hosts)
                continue
            for host in map(hosts.get, where.split(", ")):
                said = host.run(REMOTE + script.replace("systemctl daemon-reload", RELOAD))
                act_remotely(said, host.path(""), hosts)

        gpu1.run("head -c 20M /dev/urandom >/tmp/data; cp /tmp/data /mnt/train")
        libraries = store1.run(f"cat /proc/{store1.show('nvstore-storage', 'MainPID')}/maps")
        assert re.search(r"/opt/nvstore/.*libisal", libraries)

        # No client can reach the first address, and nothing says so: its packets are dropped.
        switch.run("ip route add blackhole 10.78.0.0/24")
        store2.run("""echo 'advertise = ["10.78.0.2", "store2"]' >>/etc/nvstore/storage.toml""")
        gpu1.run("systemctl stop /mnt/train")
        for host in (store1, store2, meta1):
            host.run("systemctl stop 'nvstore*'")
        gpu1.run("systemctl start --no-block /mnt/train")
        for host in (store2, store1):
            host.run("systemctl start multi-user.target")
        time.sleep(12)  # Longer than a mount waits by default.
        meta1.run("systemctl start multi-user.target")
        eventually(lambda: gpu1.show("/mnt/train", "ActiveState") == "active")
        gpu1.run("cmp /tmp/data /mnt/train/data; cp /tmp/data /mnt/train/second")
        store1.run("systemctl stop nvstore-storage")
        assert gpu1.run("nvstore cp train:/second /dev/stdout | cmp - /tmp/data") == ""
        report = json.loads(gpu1.run("nvstore doctor --json 2>/dev/null", status=1))
        verdicts = {found["check"]: found["verdict"] for found in report["checks"]}
        assert (verdicts["node store1"], verdicts["node store2"]) == ("fail", "warn")


def act_remotely(output, own_root, hosts):
    for line in output.splitlines():
        match line.split():
            case ["REMOTE", "ssh", name, *command]:
                hosts[name].run(" ".join(command))
            case ["REMOTE", "scp", flag, source, target]:
                name, _, path = target.partition(":")
                flag = flag.replace("-p", "--preserve=mode")
                subprocess.run(
                    ["cp", flag, f"{own_root}{source}", hosts[name].path(path)], check=True
                )
