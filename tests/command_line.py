import os
import subprocess

from tests.rig import NVSTORE


class CommandLine:
    """Runs `nvstore` as a user does, and holds every run to the conventions for errors."""

    def __init__(self, cluster_path):
        self._environment = os.environ | {"NVSTORE_CLUSTER": str(cluster_path)}
        self._started = []

    def __call__(self, *arguments, **options):
        """Return the output of a command that must succeed."""
        command = self.start(*arguments, **options)
        output, errors = command.communicate()
        assert (command.returncode, errors) == (0, "")
        return output

    def fails(self, *arguments, status=1, **options):
        """Return the one line of a command that must fail."""
        command = self.start(*arguments, **options)
        _, errors = command.communicate()
        assert command.returncode == status, errors
        assert errors.startswith("nvstore: ")
        assert errors.count("\n") == 1
        assert "internal error" not in errors
        return errors

    def start(self, *arguments, env=(), **options):
        words = [word if isinstance(word, bytes) else str(word) for word in arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = subprocess.Popen(
            [*NVSTORE, *words], env=self._environment | dict(env), text=True, **pipes | options
        )
        self._started.append(command)
        return command

    def end_all(self):
        while self._started:
            with self._started.pop() as command:
                command.kill()
