import os
import subprocess
import sys

import pytest


@pytest.fixture
def url(fs, volume):
    return f"nvstore://{volume.name}"


def rows(count=1000):
    return {"id": list(range(count)), "part": [f"p{number % 3}" for number in range(count)]}


def test_pandas_writes_and_reads_parquet_and_csv(cluster, volume):
    import pandas

    frame, url = pandas.DataFrame(rows()), f"nvstore://{volume.name}/tables"
    options = {"storage_options": {"cluster": str(cluster.path)}}
    frame.to_parquet(f"{url}/events.parquet", **options)
    frame.to_csv(f"{url}/events.csv.gz", index=False, **options)
    assert volume.read("/tables/events.parquet").startswith(b"PAR1")
    assert pandas.read_parquet(f"{url}/events.parquet", **options).equals(frame)
    assert pandas.read_csv(f"{url}/events.csv.gz", **options).equals(frame)


def test_pandas_needs_only_the_url(url):
    import pandas

    frame = pandas.DataFrame(rows())
    frame.to_parquet(f"{url}/new/events.parquet")
    frame.to_parquet(f"{url}/parts", partition_cols=["part"])
    assert pandas.read_parquet(f"{url}/new/events.parquet").equals(frame)
    assert sorted(pandas.read_parquet(f"{url}/parts")["id"]) == rows()["id"]
    with pytest.raises(FileNotFoundError):
        pandas.read_parquet(f"{url}/missing.parquet")


def test_pyarrow_rewrites_and_filters_a_partitioned_dataset(fs, volume):
    import pyarrow
    import pyarrow.dataset
    import pyarrow.parquet

    path = f"{volume.name}/events"
    for count in (10, 1000):
        pyarrow.parquet.write_to_dataset(
            pyarrow.table(rows(count)),
            path,
            ["part"],
            filesystem=fs,
            existing_data_behavior="delete_matching",
        )
    assert volume.listdir("/events") == ["part=p0", "part=p1", "part=p2"]
    found = pyarrow.dataset.dataset(path, filesystem=fs, partitioning="hive")
    table = found.to_table(filter=pyarrow.dataset.field("part") == "p1")
    assert sorted(table["id"].to_pylist()) == list(range(1, 1000, 3))
    assert pyarrow.parquet.read_table(f"fsspec+nvstore://{path}").num_rows == 1000


def test_datasets_loads_and_saves_in_several_processes(cluster, volume, tmp_path):
    # In a process of its own: it reads its settings once, at import, and forks.
    script = """
import sys

def stay_on_loopback(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        sys.exit(f"it tried to reach {host}")

sys.addaudithook(stay_on_loopback)
import datasets
url = sys.argv[1]
whole = datasets.Dataset.from_dict({"id": list(range(100))})
for number in range(2):
    whole.shard(2, number).to_parquet(f"{url}/data/{number}.parquet")
files = {"data_files": f"{url}/data/*.parquet", "split": "train"}
loaded = datasets.load_dataset("parquet", num_proc=2, **files)
streamed = datasets.load_dataset("parquet", streaming=True, **files)
loaded.save_to_disk(f"{url}/saved", num_proc=2)
for found in (loaded, streamed, datasets.load_from_disk(f"{url}/saved")):
    assert [row["id"] for row in found] == list(range(100))
"""
    environment = os.environ | {
        "NVSTORE_CLUSTER": str(cluster.path),
        "HF_HOME": str(tmp_path),
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "0",  # Its offline mode refuses to download from any URL.
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "USE_TORCH": "0",
    }
    command = [sys.executable, "-P", "-c", script, f"nvstore://{volume.name}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert volume.listdir("/data") == ["0.parquet", "1.parquet"]
    assert sum(name.endswith(".arrow") for name in volume.listdir("/saved")) == 2
