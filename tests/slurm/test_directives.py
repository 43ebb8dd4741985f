import subprocess
import sys

import pytest

from nvstore.base.errors import InvalidArgument
from nvstore.base.units import GIB
from nvstore_client.slurm.directives import Directives, StagingDirective, parse

SCRIPT = b"""#!/bin/bash
#SBATCH --nodes 2

#NVSTORE size=2G
#NVSTORE stage_in s3://bucket/set in profile=lab
#NVSTORE stage_in 'data@v1:/a b' /in/ \\
#NVSTORE     cluster=~/data.toml
#NVSTORE stage_out out ~/$(reboot);`id`\\ \xff
srun train
"""


def test_words_are_split_as_by_a_shell_and_nothing_is_expanded():
    assert parse(SCRIPT, 0) == Directives(
        2 * GIB,
        (
            StagingDirective(True, "/in", "s3://bucket/set", profile="lab"),
            StagingDirective(True, "/in/", "data@v1:/a b", cluster="~/data.toml"),
            StagingDirective(False, "/out", "~/$(reboot);`id` \udcff"),
        ),
    )


def test_the_check_that_holds_up_slurms_controller_does_not_load_the_client():
    check = "import sys, nvstore_client.slurm.directives; sys.exit('trio' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", check], check=True)


def test_a_job_that_gives_no_size_gets_the_largest():
    assert parse(b"#!/bin/sh\n#NVSTORE\n", GIB) == Directives(GIB, ())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("size=2G", "line 2: a job may have up to 1"),
        ("size=0", "cannot be 0"),
        ("size=much", "much"),
        ("size=1M\n#NVSTORE size=1M", "line 3: the size is given twice"),
        ("stagein /a b", "write size=SIZE"),
        ("stage_in /a", "write size=SIZE"),
        ("stage_in /my data in", "quote a place"),
        ("stage_in '/a in", "quote is not closed"),
        ("stage_in --help in", "starts with / or ~/"),
        ("stage_in /a in cluster=mine.toml", "starts with / or ~/"),
        ("stage_in /a ../job.json", "a path in the job's volume"),
        ("stage_in /a $NVSTORE_SCRATCH/in", "a path in the job's volume"),
        ("stage_out s3://bucket/results /out", "a path in the job's volume"),
        ("stage_out other:/out /a", "a path in the job's volume"),
        ("stage_out out s3://key:secret@bucket/a", "any keys in the environment"),
        ("stage_out out /a\\", "ends in a backslash"),
        ("size=1M\ncd /\n#NVSTORE stage_out out /a", "line 4 is below the first command"),
        ("stage_in /a\0 b", "NUL"),
        ("stage_in /a b\n#NVSTORE " * 65, "up to 64 places"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(InvalidArgument, match=cause) as refusal:
        parse(f"#!/bin/sh\n#NVSTORE {line}\n".encode(), GIB)
    assert "secret" not in str(refusal.value)
