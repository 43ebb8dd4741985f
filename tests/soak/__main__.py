"""Inflict random faults on real daemons and mounts, under checkpoints and file writes."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.soak.soaking import say, soak

parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="repeats the faults")
parser.add_argument("--directory", type=Path, help="where the devices and logs go: 2 GiB")
options = parser.parse_args()
if options.faults < 1:
    parser.error("--faults must be at least 1")
if options.directory and not options.directory.is_dir():
    parser.error(f"{options.directory} is not a directory")
if os.geteuid():
    parser.error("network namespaces need root")

for number in (signal.SIGTERM, signal.SIGHUP):  # So that it still stops and unmounts everything.
    signal.signal(number, lambda number, _: sys.exit(128 + number))
directory = Path(tempfile.mkdtemp(prefix="nvstore-soak-", dir=options.directory)).resolve()
say(f"seed {options.seed}; if it fails, the logs stay in {directory}")
for measure, figure in soak(directory, options.seed, options.faults).items():
    say(f"{measure}: {figure}")
shutil.rmtree(directory)
say("passed")
