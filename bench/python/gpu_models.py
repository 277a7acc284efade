"""PyTorch's side of the stage `models`: one model's reference, and its compiled peer.

The reference is PyTorch in full f32. How far PyTorch itself is from that, in the model's type, says
what error rounding explains.
"""

import os
import time
from collections.abc import Callable

import random_models
import torch
import wire
from random_models import Inputs
from static_generation import Generation, logits_before

DEVICE = os.environ["BENCH_DEVICE"]
TYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def compiler(fun: Callable) -> Callable:
    """On a CPU, which only tries this script, the function is traced but no code is generated."""
    options = {"mode": "reduce-overhead"} if DEVICE == "cuda" else {"backend": "aot_eager"}
    return torch.compile(fun, fullgraph=True, dynamic=False, **options)


def error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative error of any tensor, in the Euclidean norm."""
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(a.float() - e).norm() / e.norm() for a, e in pairs]).max().item()


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Peer:
    def prepare(self, described: dict, folder: str) -> dict:
        """Writes the checkpoint, the inputs and what is expected, and compiles the peer."""
        dtype = TYPES[described["type"]]
        random_models.save(described, folder, DEVICE, dtype)
        self.model = random_models.load(described, folder, DEVICE, dtype)
        self.exact = random_models.load(described, folder, DEVICE, torch.float32)
        drawn = random_models.draw_inputs(described, DEVICE, dtype)
        self.inputs = random_models.for_torch(drawn, dtype)
        self.exact_inputs = random_models.for_torch(drawn, torch.float32)

        # In f32 both sides compute with f32's accuracy.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        answer = getattr(self, described["task"])(described, folder)
        files = wire.write([value.cpu() for value in drawn.values()], f"{folder}/input")
        skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        return answer | {"inputs": dict(zip(drawn, files, strict=True)), "skipped_graphs": skipped}

    def time(self, part: str, count: int) -> float:
        """The seconds for one call, each of which is waited for."""
        started = time.perf_counter()
        for _ in range(count):
            self.parts[part]()
            wait()
        return (time.perf_counter() - started) / count

    def warm(self, **parts: Callable) -> object:
        """CUDA graphs are recorded in the second call, and replayed from the third."""
        self.parts = parts
        for part in parts:
            self.time(part, 3)
        return parts["whole"]()

    def encode(self, _described: dict, folder: str) -> dict:
        return self.predict("last_hidden_state", folder)

    def classify(self, _described: dict, folder: str) -> dict:
        return self.predict("logits", folder)

    def predict(self, output: str, folder: str) -> dict:
        expected = self.exact(**self.exact_inputs)[output]
        compiled = compiler(lambda inputs: self.model(**inputs)[output])
        return {
            "expected": wire.write([expected.cpu()], f"{folder}/expected")[0],
            "rounding": error([self.model(**self.inputs)[output]], [expected]),
            "error": error([self.warm(whole=lambda: compiled(self.inputs))], [expected]),
        }

    def train(self, described: dict, folder: str) -> dict:
        def step(model: torch.nn.Module, loss_of: Callable) -> list[torch.Tensor]:
            torch.compiler.cudagraph_mark_step_begin()
            weights = list(model.parameters())
            gradients = torch.autograd.grad(loss_of(model, self.inputs), weights)
            with torch.no_grad():
                return torch._foreach_add(weights, gradients, alpha=-described["learning_rate"])

        @torch.no_grad()
        def changes(after: list[torch.Tensor]) -> list[torch.Tensor]:
            return [a.float() - b for a, b in zip(after, self.exact.parameters(), strict=True)]

        expected = changes(step(self.exact, loss))
        compiled = compiler(loss)
        answer = {
            "rounding": error(changes(step(self.model, loss)), expected),
            "error": error(changes(self.warm(whole=lambda: step(self.model, compiled))), expected),
        }

        # As a checkpoint, the changes reach Bumblebee under its own names and layouts.
        for weight, change in zip(self.exact.parameters(), expected, strict=True):
            weight.data = change
        self.exact.save_pretrained(f"{folder}/changes")
        return answer

    def generate(self, described: dict, _folder: str) -> dict:
        generation = Generation(self.model, self.inputs, described["tokens"])
        generation.compile(compiler)
        blank = {
            name: value if name == "attention_mask" else torch.zeros_like(value)
            for name, value in self.inputs.items()
        }
        tokens = self.warm(
            start=lambda: generation.run(blank, whole=False),
            whole=lambda: generation.run(self.inputs, whole=True),
        )
        exact = self.exact_logits(tokens)
        rounding = error([logits_before(self.model, self.inputs, tokens)], [exact])
        return {"rounding": rounding, "error": self.regret(tokens[0].tolist())}

    def exact_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        return logits_before(self.exact, self.exact_inputs, tokens)

    def regret(self, chosen: list[int]) -> float:
        """How far below the best logit a chosen token's is at worst, in deviations of the logits.

        Random weights give near ties, after which two correct programs write different texts. So
        each token is judged after those that its own program chose.
        """
        tokens = torch.tensor([chosen], device=DEVICE)
        logits = self.exact_logits(tokens)
        shortfall = logits.amax(1) - logits.gather(1, tokens.T)[:, 0]
        return (shortfall / logits.std(1)).max().item()


def loss(model: torch.nn.Module, inputs: Inputs) -> torch.Tensor:
    logits = model(inputs["input_ids"], use_cache=False).logits.float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())


if __name__ == "__main__":
    wire.serve(Peer())
