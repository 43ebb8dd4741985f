"""The real Trainer, on a tiny model that is built here."""

import json
import os

import pytest
import torch
import torch.distributed as dist

import nvstore
from nvstore.api.mounted import MountedCatalog
from tests.torch.rig import Killed, die, job


@pytest.fixture(scope="module")
def train():
    import transformers  # Takes seconds, which runs of other tests need not pay.

    from nvstore.torch.huggingface import Trainer

    model_class, config_class = transformers.GPT2LMHeadModel, transformers.GPT2Config

    class Dying(Trainer):
        fatal_step = None

        def evaluate(self, **_):
            self.control.should_evaluate = False
            return {"eval_loss": self.state.global_step}

        def _save_rng_state(self, output_dir):
            if self.state.global_step == self.fatal_step:
                die()
            super()._save_rng_state(output_dir)

    def train(directory, fatal_step=None, resume=False, **options):
        if dist.is_initialized():
            rank, size = str(dist.get_rank()), str(dist.get_world_size())
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
            os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        model = model_class(config_class(**sizes, bos_token_id=0, eos_token_id=0))
        samples = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]
        arguments = transformers.TrainingArguments(
            str(directory),
            max_steps=8,
            save_steps=2,
            save_total_limit=2,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = Dying(model, arguments, train_dataset=samples, eval_dataset=samples[:4])
        trainer.fatal_step = fatal_step
        trainer.train(resume_from_checkpoint=resume)
        return [parameter.tolist() for parameter in model.parameters()]

    return train


def test_two_ranks_resume_after_one_is_killed_during_a_save(train, pair):
    here, there = pair
    expected = job(2, lambda rank: train(here / "calm"))
    with pytest.raises(Killed):
        job(2, lambda rank: train(here / "run", fatal_step=6 if rank else None))
    assert sorted(os.listdir(there / "run")) == ["checkpoint-2", "checkpoint-4"]
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(os.listdir(there / "run/checkpoint-4"))

    MountedCatalog().pin(there / "run/checkpoint-2")
    try:
        assert job(2, lambda rank: train(there / "run", resume=True)) == expected
        names = [one.name.decode() for one in MountedCatalog().list(here / "run")]
    finally:
        MountedCatalog().pin(there / "run/checkpoint-2", False)
    assert names == sorted(os.listdir(here / "run")) == [f"checkpoint-{n}" for n in (2, 6, 8)]


def test_the_best_checkpoint_is_recorded_by_its_own_name_and_is_not_rotated(train, pair):
    run = pair[0] / "run"
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    job(1, lambda rank: train(run, **options), group=False)
    assert sorted(os.listdir(run)) == ["checkpoint-2", "checkpoint-8"]
    for name in os.listdir(run):
        state = json.loads((run / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(run / "checkpoint-2")


def test_an_output_directory_outside_a_mount_is_refused_before_training(train, tmp_path):
    def work(rank):
        with pytest.raises(nvstore.InvalidArgument, match="not in an nvstore mount"):
            train(tmp_path, save_strategy="no")

    job(1, work, group=False)
