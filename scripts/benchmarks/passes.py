"""Forward and backward of one micro-batch on one rank, beside `transformers`: by the count, and by the clock."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.bench import Bench, spread
from benchmarks.counting import Count, as_on_an_h100
from moe import Architecture, LanguageModel, Routing
from moe.integrations.huggingface.config import write_sizes
from moe.models.flops import flops_per_token
from nonuniform import AdamW, Batching, Job
from nonuniform.metrics.peaks import flops_of
from nonuniform.state.model import ModelState

OLMOE = Architecture(
    model_type="olmoe",
    hidden_size=2048,
    num_hidden_layers=16,
    num_attention_heads=16,
    vocab_size=50_304,
    moe_intermediate_size=1024,
    num_experts=64,
    num_experts_per_tok=8,
)
QWEN3 = Architecture(
    hidden_size=2048,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=151_936,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
H100_FLOPS_A_SECOND = flops_of("H100", torch.bfloat16)


class Workload(NamedTuple):
    sizes: Architecture
    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    samples: int = 4
    seq_len: int = 4096

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len

    def ids(self) -> Tensor:
        shape, generator = (self.samples, self.seq_len + 1), torch.Generator().manual_seed(0)
        return torch.randint(self.sizes.vocab_size, shape, generator=generator).to(self.device)

    def model_flops(self) -> float:
        return self.tokens * flops_per_token(self.sizes, self.seq_len)

    def read(self, tensor: Any, field: str, units: np.ndarray) -> Tensor | None:
        """The first weights, drawn on the device to save time."""
        if field != "weight":
            return None
        values = torch.empty(len(units), *tensor.unit_shape, dtype=tensor.state_dtype, device=self.device)
        if tensor.decay:
            return values.normal_(0, 0.02)
        return values.fill_(tensor.trainable)


@contextmanager
def our_pass(work: Workload, routing: Routing | None = None) -> Iterator[Callable[[], None]]:
    """A call that adds one micro-batch to the gradients of a step, which never commits."""
    model = LanguageModel(work.sizes, routing or Routing(aux_loss_coef=0), dtype=work.dtype)
    ids = work.ids()
    # The meta device has no values for the job's own decisions, so only the model goes there.
    with mock.patch("nonuniform.runtime.job.ModelState", lambda *given: ModelState(*given[:3], work.device)):
        job = Job(model.to(work.device), AdamW(), Batching(work.samples, work.samples), initial=work)
    with closing(job):
        step = job.begin()
        yield lambda: model(ids, step.micro_batch(step.samples, last=False)).sum().backward()


@contextmanager
def their_pass(work: Workload, experts: str = "grouped_mm") -> Iterator[Callable[[], None]]:
    """The same in eager `transformers`, whose gradients add up in the weights' own type."""
    import transformers

    sizes = write_sizes(work.sizes, {"use_cache": False}, work.seq_len, str(work.dtype).removeprefix("torch."))
    config = transformers.AutoConfig.for_model(**sizes)
    with work.device:
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts).train()
    ids = work.ids()
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    yield lambda: model(inputs, labels=targets, shift_labels=targets).loss.backward()


def count_pass(work: Workload, side: Callable[..., Any], *options: Any) -> Count:
    """The count of a step's second micro-batch, with a router that is balanced."""
    rows = work.tokens * work.sizes.num_experts_per_tok

    class Balanced(Count):
        def on_host(self, tensor: Tensor) -> Tensor:
            return torch.full(tensor.shape, rows // work.sizes.num_experts)

    with side(work, *options) as one_pass:
        for count in (Balanced(), Balanced()):
            with as_on_an_h100(count):
                one_pass()
    return count


def roofline(bench: Bench) -> None:
    """an estimate for an H100, from counts on the meta device, against transformers"""
    print("  AN ESTIMATE, not a measurement: forward and backward of 4 x 4,096 tokens in bfloat16, on one rank.")
    for name, sizes in {
        "OLMoE, 16 layers, vocabulary 50,304": OLMOE,
        "OLMoE, 16 layers, vocabulary 151,936": OLMOE.model_copy(update={"vocab_size": 151_936}),
        "Qwen3-30B-A3B, 48 layers": QWEN3,
    }.items():
        work = Workload(sizes, torch.device("meta"))
        counts = {"ours": count_pass(work, our_pass), "transformers": count_pass(work, their_pass)}
        print(f"  {name}: speed-up {counts['transformers'].seconds.total() / counts['ours'].seconds.total():.2f}")
        for side, count in counts.items():
            totals, kinds = count.totals, ("launches", "copies", "blocking copies", "synchronisations", "waits")
            print(
                f"    {side}: {count.seconds.total() * 1e3:.0f} ms; {totals['flops'] / 1e12:.0f} TFLOP,",
                f"{totals['bytes'] / 1e9:.0f} GB outside products,",
                ", ".join(f"{totals[kind]} {kind}" for kind in kinds),
            )
            largest = count.seconds.most_common(6)
            print("      ms:", ", ".join(f"{kernel.rpartition('.')[2]} {s * 1e3:.1f}" for kernel, s in largest))


def clocked(bench: Bench) -> None:
    """the roofline's comparison by the clock: at OLMoE's width on a GPU, and at a small one on a CPU"""
    if torch.cuda.is_available():
        work = Workload(OLMOE.model_copy(update={"num_hidden_layers": 4}), torch.device("cuda", 0))
    else:
        small = {"num_hidden_layers": 2, "hidden_size": 128, "moe_intermediate_size": 64, "vocab_size": 1024}
        work = Workload(OLMOE.model_copy(update=small), torch.device("cpu"), torch.float32, seq_len=128)
    ours = _clock("ours", work, bench.rounds, our_pass)
    theirs = [_clock(f"transformers, {name}", work, bench.rounds, their_pass, name) for name in ("grouped_mm", "eager")]
    layers = f"{work.sizes.num_hidden_layers} layers of hidden size {work.sizes.hidden_size}"
    print(f"  speed-up {min(theirs) / ours:.2f} over the faster; {layers}, {work.tokens} tokens, on {work.device.type}")


def _clock(name: str, work: Workload, rounds: int, side: Callable[..., Any], *options: Any) -> float:
    """Print and return the seconds of a pass. Peak memory includes the weights, and our optimizer's state."""
    gpu, seconds = work.device.type == "cuda", []
    gc.collect()
    with side(work, *options) as one_pass:
        for index in range(2 + 2 * rounds):
            if gpu and index == 2:
                at_rest = torch.cuda.memory_allocated()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            one_pass()
            if gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    median = float(np.median(seconds[2:]))
    figures = f"  {name}: {spread(work.tokens / np.array(seconds[2:]), ',.0f')} tokens/s"
    if gpu:
        peak = torch.cuda.max_memory_allocated()
        figures += f", MFU {work.model_flops() / median / H100_FLOPS_A_SECOND:.1%} of an H100,"
        figures += f" peak {peak / 1e9:.1f} GB of which {(peak - at_rest) / 1e9:.1f} for the pass"
    print(figures, flush=True)
    return median
