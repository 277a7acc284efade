"""Times one library on the work that bench/run.exs describes, a JSON line each way."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Work = dict[str, Callable[..., Any]]

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


def numpy_peer() -> tuple[Callable, Callable, Work]:
    work = {
        "add": np.add,
        "exp": np.exp,
        "sum": np.sum,
        "transpose": lambda x: np.ascontiguousarray(x.T),
        "matmul": np.matmul,
    }
    return (lambda x: x), (lambda x: x), work


def torch_peer() -> tuple[Callable, Callable, Work]:
    import torch

    torch.set_grad_enabled(False)
    work = {
        "add": torch.add,
        "exp": torch.exp,
        "sum": torch.sum,
        "transpose": lambda x: x.t().contiguous(),
        "matmul": torch.matmul,
        "qr": torch.linalg.qr,
        "eigh": torch.linalg.eigh,
        "svd": torch.linalg.svd,
        "lu": torch.linalg.lu,
        "cholesky": torch.linalg.cholesky,
        "solve": torch.linalg.solve,
        "determinant": torch.linalg.det,
    }
    return (lambda x: torch.tensor(x, device=DEVICE)), (lambda _: torch.cuda.synchronize()), work


def jax_peer() -> tuple[Callable, Callable, Work]:
    import jax
    import jax.numpy as jnp

    def softmax(x):
        e = jnp.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    def norm(x):
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)

    def mlp_step(x, y, *weights):
        def loss(w):
            hidden = jnp.tanh(jnp.tanh(x @ w[0]) @ w[1])
            return ((hidden @ w[2] - y) ** 2).mean()

        return tuple(w - 0.01 * g for w, g in zip(weights, jax.grad(loss)(weights), strict=True))

    def transformer(x, wq, wk, wv, wo, up, down):
        normed = norm(x)
        q, k, v = ((normed @ w).reshape(8, 128, 4, 64).transpose(0, 2, 1, 3) for w in (wq, wk, wv))
        mixed = softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 8) @ v
        x = x + mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ wo
        return x + jnp.maximum(norm(x) @ up, 0) @ down

    compiled = {
        "tiny": lambda x, y: x * y + 1,
        "parameters": lambda p: sum(p.values()),
        "matmul": jnp.matmul,
        "softmax": softmax,
        "conv": lambda x, k: jax.lax.conv(x, k, (1, 1), "SAME"),
        "mlp_step": mlp_step,
        "transformer": transformer,
    }
    work = {f"jit_{name}": jax.jit(fun) for name, fun in compiled.items()}

    def wait(result):
        (result[0] if type(result) is tuple else result).block_until_ready()

    eager = {name: getattr(jnp, name) for name in ("add", "exp", "sum", "transpose", "matmul")}
    return jax.device_put, wait, eager | work


def main() -> None:
    peers = {"numpy": numpy_peer, "torch": torch_peer, "jax": jax_peer}
    place, wait, work = peers[sys.argv[1]]()
    waits = sys.argv[1] == "jax" or DEVICE == "cuda"

    for line in sys.stdin:
        match json.loads(line):
            case ["prepare", name, inputs, checked]:
                fun = work[name]
                args = [place(np.fromfile(path, np.float32).reshape(dims)) for path, dims in inputs]
                if name == "jit_parameters":
                    args = [{f"p{i}": x for i, x in enumerate(args)}]
                result = fun(*args)
                result = result[checked] if isinstance(result, tuple) else result
                result = result.cpu() if sys.argv[1] == "torch" else result
                answer = float(np.abs(np.asarray(result), dtype=np.float64).sum())
            case ["prepare_embedding", folder, texts, length]:
                import embedding_peers as model

                prepare = model.in_jax if sys.argv[1] == "jax" else model.in_torch
                fun, args = prepare(folder, model.token_ids(folder, texts, length))
                answer = np.asarray(fun(*args)).tolist()
            case ["time", count]:
                start = time.perf_counter()
                if waits:
                    for _ in range(count):
                        wait(fun(*args))
                else:
                    for _ in range(count):
                        fun(*args)
                answer = (time.perf_counter() - start) / count
            case ["time_new_shapes", sizes]:
                fresh = [place(np.ones(size, np.float32)) for size in sizes]
                start = time.perf_counter()
                for x in fresh:
                    wait(work["add"](x, x))
                answer = (time.perf_counter() - start) / len(sizes)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
