"""Runs a function in processes that form a process group on the loopback interface."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from reference import are_tensors_equal, make_classification_dataset, make_trainer

# Each of these takes seconds to import. Creating an optimizer imports torch._dynamo.
multiprocessing.set_forkserver_preload(
    ["torchlot", "pytest", "dp_accounting", "torch.testing", "torch._dynamo"]
)


def run_on_ranks(
    world_size, function, *args, backend="gloo", start="forkserver", terminated_ranks=()
):
    """Returns each rank's `function(rank, *args)`. `terminated_ranks` return no result."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        group_options = {
            "backend": backend,
            "world_size": world_size,
            "init_method": f"file://{directory}/store",
        }
        group_options["timeout"] = datetime.timedelta(seconds=60)
        context = multiprocessing.get_context(start)
        processes = [
            context.Process(target=_run_rank, args=(directory, rank, group_options, function, args))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        reporting_ranks = [rank for rank in range(world_size) if rank not in terminated_ranks]
        deadline = time.monotonic() + 150
        for rank in reporting_ranks or terminated_ranks:
            processes[rank].join(deadline - time.monotonic())
        for process in processes:
            process.kill()
            process.join()
        errors = [path.read_text() for path in sorted(directory.glob("*.error"))]
        assert not errors, "\n".join(errors)
        return [
            torch.load(directory / f"{rank}.pt", weights_only=False) for rank in reporting_ranks
        ]


def run_in_process(function, *args):
    """Returns the exit code of a new process that calls `function(*args)`."""
    process = multiprocessing.get_context("forkserver").Process(target=function, args=args)
    process.start()
    process.join(150)
    process.kill()
    process.join()
    return process.exitcode


def _run_rank(directory, rank, group_options, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group(rank=rank, **group_options)
        # No rank may exit while another is still connecting.
        dist.barrier()
        torch.save(function(rank, *args), directory / f"{rank}.pt")
    except BaseException:
        (directory / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
    else:
        if dist.is_initialized():
            dist.destroy_process_group()


def make_adam_trainer(*, dropout=0.0, device="cpu", optimizer=torch.optim.Adam, **options):
    """Equal on every rank and in a single process. Its blocks span parameter boundaries."""
    torch.manual_seed(0)
    data = options.pop("dataset", None) or make_classification_dataset()
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Dropout(dropout), nn.Linear(9, 3))
    optimizer_instance = optimizer(model.to(device).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer_instance, 2, 0.5)
    defaults = {"seed": 5, "block_bytes": 16, "scheduler": scheduler}
    return make_trainer(model, data, optimizer=optimizer_instance, **defaults | options)


def take_steps(trainer, count):
    for _ in range(count):
        trainer.step()
    return trainer


def assert_identical(weights_by_rank):
    assert all(are_tensors_equal(weights, weights_by_rank[0]) for weights in weights_by_rank)
