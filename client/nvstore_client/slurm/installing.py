"""The files that join Slurm to nvstore."""

import dataclasses
import os
import re
import shlex
import sys
from importlib import resources
from pathlib import Path

from nvstore.base.config import write_config
from nvstore.base.errors import AlreadyExists, InvalidArgument
from nvstore.base.text import quoted
from nvstore_client.slurm import directives
from nvstore_client.slurm.settings import NVSTORE, SlurmSettings

_MARK = "Written by `nvstore slurm install`, which replaces it."
_PLAIN = re.compile(r"[\w./+-]+", re.ASCII)


def require_plain(what: str, text: str) -> str:
    """It goes into slurm.conf, sudoers and a job's variables, none of which can quote all."""
    if not _PLAIN.fullmatch(text):
        raise InvalidArgument(f"{what} {quoted(text)} may have only letters, digits and . / + - _")
    return text


def configured(directory: Path, key: str) -> list[str]:
    """Return the values that slurm.conf gives the key, not counting files that it includes."""
    text = (directory / "slurm.conf").read_text(errors="replace")
    return re.findall(rf"^\s*{key}\s*=\s*([^\s#]+)", text, re.IGNORECASE | re.MULTILINE)


def missing_lines(directory: Path) -> list[str]:
    wanted = {
        "BurstBufferType": "burst_buffer/lua",
        "Prolog": str(directory / "nvstore-prolog"),
        "Epilog": str(directory / "nvstore-epilog"),
    }
    return [
        f"{key}={text}" for key, text in wanted.items() if text not in configured(directory, key)
    ]


def install(directory: Path, settings: SlurmSettings, slurm_user: str, sudoers: Path) -> list[Path]:
    """Write nothing unless all can be written without replacing another's. Return the paths."""
    config, hook = directory / "nvstore.toml", directory / "nvstore-hook"
    command = shlex.join([*NVSTORE, "slurm", "hook", "--settings", str(config)])
    check = [
        "timeout",
        "5",
        sys.executable,
        "-P",
        "-m",
        directives.__name__,
        str(settings.max_size),
    ]
    constants = {
        "HOOK": f"{'sudo -n ' * (slurm_user != 'root')}{hook}",
        "CHECK": shlex.join(check),
        "SCRATCH": str(settings.scratch),
        "PREFIX": settings.prefix,
    }
    lua = "".join(f"local {name} = {_lua_text(text)}\n" for name, text in constants.items())
    lua += "\n" + resources.files(__package__).joinpath("burst_buffer.lua").read_text()
    script = f"#!/bin/sh\n# {_MARK}\nexport PATH=/usr/sbin:/usr/bin:/sbin:/bin\nexec {command} --"
    files = {
        hook: (f'{script} "$@"\n', 0o755),
        directory / "nvstore-prolog": (
            f'{script} prolog "$SLURM_JOB_ID" "$SLURM_JOB_UID"\n',
            0o755,
        ),
        directory / "nvstore-epilog": (f'{script} epilog "$SLURM_JOB_ID"\n', 0o755),
        directory / "burst_buffer.lua": (f"-- {_MARK}\n{lua}", 0o644),
    }
    if slurm_user != "root":
        rule = f"Defaults!{hook} !requiretty\n{slurm_user} ALL = (root) NOPASSWD: {hook}\n"
        files[sudoers] = (f"# {_MARK}\n{rule}", 0o440)
    for path in files:
        if os.path.lexists(path) and _MARK.encode() not in path.read_bytes():
            raise AlreadyExists(f"{path} is not nvstore's, and is never replaced; move it first")
    # An administrator may have added timeouts, or the users who may stage.
    if not (conf := directory / "burst_buffer.conf").exists():
        files[conf] = (f"Directive={directives.MARK[1:]}\nFlags=TeardownFailure\n", 0o644)
    elif not re.search(r"^\s*(?i:Directive)\s*=\s*NVSTORE\b", conf.read_text(), re.MULTILINE):
        raise AlreadyExists(f"{conf} does not say Directive=NVSTORE; add that, or move it first")
    write_config(config, {key: str(value) for key, value in dataclasses.asdict(settings).items()})
    for path, (text, mode) in files.items():
        draft = path.with_name(f".{path.name}.new")
        draft.write_bytes(os.fsencode(text))
        draft.chmod(mode)
        draft.replace(path)
    return [config, *files]


def _lua_text(text: str) -> str:
    plain = (
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03}" for b in os.fsencode(text)
    )
    return f'"{"".join(plain)}"'
