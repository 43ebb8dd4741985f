"""`nvstored storage` as an operator runs it."""

import contextlib
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from nvstore.base.address import Address
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Unreachable
from nvstore.base.system import System
from nvstore.base.units import MIB
from nvstore.protocol.extents import Get
from nvstore.rpc.client import Channel, Endpoint
from nvstore_daemon.main import main
from nvstore_daemon.storage.provision import format_device
from tests.daemon.storage.rig import CLUSTER_ID, content, key, put_request

NVSTORED = [sys.executable, "-m", "nvstore_daemon.main"]
SIZES_BLOCKS = (1, 1024, 5, 17, 1, 100)


def write_config(cluster_file, **changes):
    values = {"cluster": "'cluster.toml'", "node": "'node1'", "listen": "'127.0.0.1:0'"}
    values |= {"devices": "['node1.img']", **changes}
    path = cluster_file.with_name("storage.toml")
    path.write_text("".join(f"{name} = {value}\n" for name, value in values.items() if value))
    return str(path)


@contextlib.contextmanager
def daemon(config):
    command = [*NVSTORED, "storage", "--config", config]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "listens on" in line)
            yield process, Address.parse(line.split()[-1])
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["file", "loop"])
async def test_acknowledged_copies_survive_kill_9(kind, cluster_file, attach_loop, nursery):
    path = cluster_file.with_name("node1.img")
    with path.open("wb") as file:
        file.truncate(128 * MIB)
    if kind == "loop":
        path = Path(attach_loop(path))
    device = format_device(path, CLUSTER_ID, System()).id
    config = write_config(cluster_file, devices=f"['{path}', 'pulled.img']")
    endpoint, numbers, acknowledged = (
        Endpoint(ClusterFile.load(cluster_file)),
        itertools.count(),
        {},
    )

    async def put_until_killed(channel, process):
        with contextlib.suppress(Unreachable):
            for number in numbers:
                data = content(number, SIZES_BLOCKS[number % len(SIZES_BLOCKS)])
                await channel.call(put_request(device, number, data), payload=[data])
                acknowledged[number] = data
                if len(acknowledged) >= 30:
                    process.kill()

    with daemon(config) as (process, address):
        channel = Channel(endpoint, [address], nursery)
        async with trio.open_nursery() as writers:
            for _ in range(6):
                writers.start_soon(put_until_killed, channel, process)
    assert len(acknowledged) >= 30
    with daemon(config) as (_, address):
        channel = Channel(endpoint, [address], nursery)
        for number, data in acknowledged.items():
            into = memoryview(bytearray(len(data)))
            request = Get(device, key(number), 0, len(data) // BLOCK_BYTES)
            reply = await channel.call(request, into=[into])
            assert into.obj == data
            assert reply.checksums == put_request(device, number, data).checksums


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_device_has_one_daemon_which_stops_cleanly(stop, cluster_file):
    format_device(cluster_file.with_name("node1.img"), CLUSTER_ID, System(), 32 * MIB)
    config = write_config(cluster_file)
    with daemon(config) as (process, _):
        assert main(["storage", "--config", config, "--check"]) == 0
        second = subprocess.run([*NVSTORED, "storage", "--config", config], capture_output=True)
        assert (second.returncode, second.stderr.count(b"\n")) == (1, 1)
        assert b"in use" in second.stderr
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"devics": "[]"}, "devics: unknown key; did you mean 'devices'?"),
        ({"node": ""}, "node: missing"),
        ({"node": "'a b'"}, "node: 'a b' is not a valid node name"),
        ({"listen": "'127.0.0.1:99999'"}, "listen: '127.0.0.1:99999' is not an address"),
        ({"advertise": "['0.0.0.0']"}, "advertise: clients cannot connect"),
        ({"buffer": "'1M'"}, "buffer: too small"),
        ({"devices": "[]"}, "devices: missing or empty"),
        ({"devices": "['a', './a']"}, "is listed twice"),
        ({"devices": "['absent.img']"}, "devices: cannot open"),
        ({"devices": "['cluster.toml']"}, "run `nvstore device format`"),
    ],
)
def test_check_names_the_file_the_key_and_the_fix(changes, complaint, cluster_file, capsys):
    config = write_config(cluster_file, **changes)
    assert main(["storage", "--config", config, "--check"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert config in line
    assert complaint in line


@pytest.mark.parametrize("arguments", [[], ["storage"], ["format", "x", "--size", "big"]])
def test_bad_usage_is_one_line_and_exit_2(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.count("\n") == 1
