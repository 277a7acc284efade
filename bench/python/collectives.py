"""Times gloo's collectives between as many Python processes as the first argument says."""

import os
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import wire

Call = Callable[[torch.Tensor], torch.Tensor]


class Rank:
    def __init__(self, rank: int, size: int, store: str):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # As under torchrun, since the other cores belong to the other ranks.
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
        self.rank, self.size = rank, size

    def collective(self, operation: str, data: torch.Tensor) -> tuple[Call, torch.Tensor | float]:
        """A call that returns its result, and what that must be."""
        if operation == "all_gather":
            rows = torch.empty([self.size, len(data)])
            ranks, parts = torch.arange(1.0, self.size + 1)[:, None], list(rows)
            return lambda x: dist.all_gather(parts, x) or rows, ranks
        if operation == "broadcast":
            return lambda x: dist.broadcast(x, 0) or x, 1.0
        return lambda x: dist.all_reduce(x) or x, self.size * (self.size + 1) / 2

    def time(self, operation: str, elements: int, in_place: bool, count: int) -> float:
        values = torch.full([elements], self.rank + 1.0)
        total = values.clone()
        call, expected = self.collective(operation, total)
        assert (call(total) == expected).all()
        total.zero_()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call(total if in_place else values.clone())
        seconds = time.perf_counter() - start
        wire.settle()
        return seconds / count


def follow(pipe, rank: int, size: int, store: str) -> None:
    own = Rank(rank, size, store)
    while (task := pipe.recv()) is not None:
        pipe.send(own.time(*task))


class Leader:
    def __init__(self, own: Rank, pipes: list):
        self.own, self.pipes = own, pipes

    def time(self, *task) -> float:
        for pipe in self.pipes:
            pipe.send(task)
        return max([self.own.time(*task), *(pipe.recv() for pipe in self.pipes)])


def main(size: int) -> None:
    context = mp.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory:
        store = os.path.join(directory, "store")
        pipes, others = [], []
        for rank in range(1, size):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            others.append(context.Process(target=follow, args=(theirs, rank, size, store)))
            others[-1].start()
        wire.serve(Leader(Rank(0, size, store), pipes))
        for pipe, other in zip(pipes, others, strict=True):
            pipe.send(None)
            other.join()


if __name__ == "__main__":
    main(int(sys.argv[1]))
