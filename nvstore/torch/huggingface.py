"""Whole checkpoints for the Hugging Face Trainer, whose `output_dir` is in a mount."""

import contextlib
import os
import shutil
import tempfile
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from nvstore.api.control import require_mounted
from nvstore.api.mounted import MountedCatalog, checkpoint
from nvstore.base.errors import NotFound, NotPermitted
from nvstore.protocol.checkpoints import DEFAULT_ROUND_TIMEOUT_S


class Trainer(transformers.Trainer):
    """Each `checkpoint-N` appears with the files of all ranks or not at all, and goes at once.

    For another kind of trainer, inherit from both: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    checkpoint_timeout: float | str = DEFAULT_ROUND_TIMEOUT_S

    _decoy: str | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        require_mounted(os.fsencode(self.args.output_dir or "."))  # Not hours later, at a save.
        return super().train(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run_dir = self._get_output_dir(trial)
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        staged = checkpoint(
            os.path.join(run_dir, name),
            rank=self.args.process_index,
            world_size=self.args.world_size,
            timeout=self.checkpoint_timeout,
            overwrite=True,
        )
        # The Trainer picks the directory's name itself. It is shown a run directory in which that
        # name leads to the round, and in which there is nothing to rotate.
        with staged, tempfile.TemporaryDirectory(prefix="nvstore-") as decoy:
            os.symlink(staged.dir, os.path.join(decoy, name))
            self._decoy, earlier_best = decoy, self.state.best_model_checkpoint
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._decoy, self.state.best_model_checkpoint = None, earlier_best
            if self.state.best_global_step:
                self._record_best(run_dir, name, os.path.join(staged.dir, TRAINER_STATE_NAME))
        if self.args.push_to_hub:
            self._push_from_checkpoint(os.path.join(run_dir, name))
        if self.args.should_save:
            self._rotate(run_dir)

    def _get_output_dir(self, trial: Any) -> str:
        return self._decoy or super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._decoy is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _record_best(self, run_dir: str, saving: str, state_path: str) -> None:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        if name == saving or os.path.exists(os.path.join(run_dir, name)):
            self.state.best_model_checkpoint = os.path.join(run_dir, name)
        if self.args.should_save:
            self.state.save_to_json(state_path)

    def _rotate(self, run_dir: str) -> None:
        """As the Trainer does, but a kill cannot leave half of a checkpoint behind."""
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if not limit or limit < 0:
            return
        oldest_first = sort_checkpoints(run_dir, use_mtime=True)
        spared = {*oldest_first[-1:], best and os.path.normpath(best)}
        removable = [path for path in oldest_first if path not in spared]
        for path in removable[: max(0, len(oldest_first) - limit)]:
            try:
                with contextlib.suppress(NotPermitted):  # It is pinned, or another user's.
                    MountedCatalog().delete(path)
            except NotFound:  # It was saved without this class.
                shutil.rmtree(path, ignore_errors=True)
