"""Shims for running *stock* Megatron without a GPU, to check or convert weights. Our model needs none."""

import inspect
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe import moe_utils


@contextmanager
def stock_on_cpu() -> Iterator[None]:
    """In this block a stock one-process `GPTModel` builds, runs and saves. With a GPU it changes nothing.

    The model needs `use_cpu_initialization`, the allgather dispatcher, the local layer spec and an attention mask.
    """
    if torch.cuda.is_available():
        yield
        return
    with (
        patch("torch.cuda.current_device", lambda: "cpu"),
        patch("torch.cuda.synchronize"),
        patch.object(CudaRNGStatesTracker, "fork", lambda *_, **__: nullcontext()),
        # Megatron's own angles, but past a cache that may be keyed by a CUDA device.
        patch.object(RotaryEmbedding, "forward", lambda self, length, **_: self.get_emb(length)),
        # Without Transformer Engine, this name may be undefined.
        patch.object(moe_utils, "te_general_gemm", None, create=True),
        torch.compiler.set_stance("force_eager"),
        _one_process_groups(),
    ):
        yield


@contextmanager
def _one_process_groups() -> Iterator[None]:
    """Unless the caller has made groups."""
    with ExitStack() as stack:
        if not dist.is_initialized():
            stack.enter_context(patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            # `nonuniform run` wraps this function, and would give a group of the job's size.
            init_process_group = inspect.unwrap(dist.init_process_group)
            init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel()
            stack.callback(parallel_state.destroy_model_parallel)
        yield
