"""A sharded model that is killed again and again ends with the weights of one that never was.

$NVSTORE_KILLS sets how many times.
"""

import contextlib
import hashlib
import os
import random
import threading
import time
from functools import partial

import pytest
import torch
import torch._dynamo  # An optimizer imports it, which every forked rank would do again.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nvstore.torch import StorageReader, StorageWriter, latest_checkpoint
from tests.torch.rig import Interrupting, Killed, die, job

KILLS = int(os.environ.get("NVSTORE_KILLS", "4"))
STEPS = 2 * KILLS + 2


class Training:
    def __init__(self):
        torch.manual_seed(0)
        layers = [torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
        self.model = torch.nn.Sequential(torch.nn.Embedding(1001, 64), *layers)
        self.model[0].requires_grad_(False)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*layers, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(p for p in self.model.parameters() if p.requires_grad)
        self.step = 0

    def train(self):
        self.step += 1
        torch.manual_seed(self.step * 100 + dist.get_rank())
        outputs = self.model(torch.randint(1001, (4, 8)))
        torch.nn.functional.mse_loss(outputs, torch.randn(4, 8, 64)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load(self, place):
        state = self.state()
        dcp.load(state, storage_reader=StorageReader(place))
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]

    def digest(self):
        """Of the whole model and the optimizer's moments, however they are sharded."""
        moments = [self.optimizer.state[p] for p in self.optimizer.param_groups[0]["params"]]
        tensors = [*self.model.parameters(), *(one["exp_avg_sq"] for one in moments)]
        whole = torch.cat([tensor.full_tensor().detach().flatten() for tensor in tensors])
        return hashlib.sha256(whole.numpy()).hexdigest()


def undisturbed(rank):
    training, digests = Training(), {}
    while training.step < STEPS:
        training.train()
        digests[training.step] = training.digest()
    return digests


def disturbed(rank, run, digests, seed):
    """Resume, then die in the second step: while it trains or saves, or at one of its items."""
    training, chance = Training(), random.Random(seed)
    if newest := latest_checkpoint(run):
        training.load(newest)
        assert training.digest() == digests[training.step], f"{newest} is not whole"
    doomed = seed is not None and rank == chance.randrange(4)
    last_step = STEPS if seed is None else training.step + 2
    phase = None if seed is None else ("item", "train", "item", "save")[seed % 4]
    took_s = {}

    @contextlib.contextmanager
    def exposed(name):
        if doomed and phase == name and training.step + (name == "train") == last_step:
            threading.Timer(chance.random() * took_s[name], die).start()
        started = time.monotonic()
        yield
        took_s[name] = time.monotonic() - started

    while training.step < last_step:
        with exposed("train"):
            training.train()
        state, planner = training.state(), None
        if doomed and phase == "item" and training.step == last_step:
            planner = Interrupting(die, chance.randrange(70))
        writer = StorageWriter(f"{run}/{training.step}", keep=2, incremental=training.step % 4 > 0)
        with exposed("save"):
            if training.step % 3:
                dcp.save(state, storage_writer=writer, planner=planner)
            else:
                dcp.async_save(state, storage_writer=writer, planner=planner).result()
    if doomed:
        die()
    return training.digest()


@pytest.mark.timeout(120 + 30 * KILLS)
def test_killed_training_ends_bit_for_bit_as_if_it_never_was(cluster, volume):
    run, digests = f"{volume.name}:/run", job(4, undisturbed)[0]
    assert len(set(digests.values())) == STEPS
    for seed in range(KILLS):
        with pytest.raises(Killed):
            job(4, partial(disturbed, run=run, digests=digests, seed=seed))
    assert job(4, partial(disturbed, run=run, digests=digests, seed=None)) == [digests[STEPS]] * 4

    query = "SELECT count(*) FROM rounds WHERE volume = ? AND state <> 'published'"
    [(broken_saves,)] = cluster.query(query, volume.info().id)
    print(f"{KILLS} kills, of which {broken_saves} broke a save")
    assert broken_saves >= KILLS // 2

    def on_two(rank):
        training = Training()
        training.load(latest_checkpoint(run))
        return training.digest()

    assert job(2, on_two) == [digests[STEPS]] * 2
