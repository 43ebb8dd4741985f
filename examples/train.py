"""Train a small sharded model. Kill it at any moment and start it again: it ends the same.

torchrun --nproc-per-node 2 examples/train.py train:/example --die-in-save 30
torchrun --nproc-per-node 2 examples/train.py train:/example
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nvstore.torch import StorageReader, StorageWriter, latest_checkpoint


class DyingPlanner(dcp.DefaultSavePlanner):
    """Kills its process when the writer first asks for data, as a failing node might."""

    def resolve_data(self, write_item):
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="where the checkpoints go: VOLUME:/path, or a path in a mount")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--die-in-save", type=int, metavar="STEP", help="a multiple of 10")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    say = print if rank == 0 else lambda *_, **__: None
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    def state_at(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if newest := latest_checkpoint(arguments.run):
        state = state_at(0)
        dcp.load(state, storage_reader=StorageReader(newest))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        done = state["step"]
        say(f"resumed from {newest}", flush=True)

    for step in range(done + 1, arguments.steps + 1):
        torch.manual_seed(step * 1000 + rank)
        inputs = torch.randn(64, 32)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            dies = step == arguments.die_in_save and rank == dist.get_world_size() - 1
            writer = StorageWriter(f"{arguments.run}/step-{step}", keep=2)
            dcp.save(
                state_at(step), storage_writer=writer, planner=DyingPlanner() if dies else None
            )
            say(f"saved step {step}, loss {loss.item()!r}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
