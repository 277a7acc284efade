"""Times sharing and synchronisation between two Python processes, a JSON line each way."""

import json
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def join_group(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)


def other_side(pipe, barrier, store: str) -> None:
    join_group(1, store)
    values = torch.zeros(1 << 20)
    while (task := pipe.recv()) is not None:
        name, count = task
        for _ in range(count):
            if name == "hand_over":
                pipe.send(int(pipe.recv()[-1]))
            elif name == "barrier":
                barrier.wait()
            else:
                dist.all_reduce(values)


def main() -> None:
    context = mp.get_context("spawn")
    (pipe, theirs), barrier = context.Pipe(), context.Barrier(2)
    with tempfile.TemporaryDirectory() as directory:
        store = os.path.join(directory, "store")
        other = context.Process(target=other_side, args=(theirs, barrier, store))
        other.start()
        join_group(0, store)
        shared = torch.ones(256 << 20, dtype=torch.uint8).share_memory_()
        values = torch.zeros(1 << 20)

        def hand_over() -> None:
            pipe.send(shared)
            assert pipe.recv() == 1

        steps = {
            "hand_over": hand_over,
            "barrier": barrier.wait,
            "all_reduce": lambda: dist.all_reduce(values),
        }
        for line in sys.stdin:
            name, count = json.loads(line)
            pipe.send((name, count + 1))
            steps[name]()
            start = time.perf_counter()
            for _ in range(count):
                steps[name]()
            print(json.dumps((time.perf_counter() - start) / count), flush=True)
        pipe.send(None)
        other.join()


if __name__ == "__main__":
    main()
