"""Check, with no GPU, that each fused region becomes one Triton kernel, which compiles for an H100 and, in Triton's
interpreter, gives the results of the function as written.

The roofline counts on the first. It needs `triton`, whose presence changes what other libraries import, so .ci/run
installs it apart. The kernels are those that the compiler writes for CPU tensors; for a GPU it may split a long sum.
"""

import ast
import gc
import inspect
import re
import runpy
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction

from moe import Architecture, LanguageModel, Routing
from nonuniform.fusion import WARM_UP_TOKENS, Region, compile_regions, inductor

IMPORTS = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""
SIZES = {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1, "num_experts_per_tok": 8}
MODELS: list[dict[str, Any]] = [
    {"model_type": "olmoe"},
    {"model_type": "mixtral"},
    {"model_type": "olmoe", "clip_qkv": 8.0, "shared_expert_intermediate_size": 256},
]
"""The last one calls regions in other forms: a norm without a rotation, and a dense SwiGLU."""
BLOCK = 32
LOWEST_INDEX = {"row_of": -1, "token_of": 0}
"""The arguments that index a region's first one. Other integers are bits."""


class Kernel:
    """Takes the place of a loaded kernel in the compiler's code. Triton reads a kernel from a file, so it gets one."""

    def __init__(self, name: str, code: str, path: Path) -> None:
        path.write_text(IMPORTS + code[code.index("@triton.jit") :])
        self.function = runpy.run_path(str(path))[name]
        self.signature = ast.literal_eval(re.findall(r"'signature': (\{.*?\})", code)[0])
        self.blocks = {argument: BLOCK for argument, kind in self.signature.items() if kind == "constexpr"}

    def compile_for_sm_90(self) -> bytes:
        source = ASTSource(self.function, self.signature, self.blocks)
        stages = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
        assert "overflow<" not in stages["ttir"], "the router's jitter needs integers that wrap"
        return stages["cubin"]

    def run(self, *arguments: Any, stream: int) -> None:
        """Interpret it. TRITON_INTERPRET would do so for the whole process, which could then compile nothing."""
        grid = (triton.cdiv(arguments[list(self.signature).index("xnumel")], BLOCK),)
        with (
            mock.patch.object(triton.JITFunction, "__call__", lambda f, *a, **k: InterpretedFunction(f.fn)(*a, **k)),
            np.errstate(divide="ignore"),  # Masked lanes take the logarithm of 0.
            mock.patch.dict(self.function.fn.__globals__, libdevice=tl.math),  # The interpreter has no libdevice.
        ):
            InterpretedFunction(self.function.fn)[grid](*arguments, **self.blocks)


def few(size: int) -> int:
    """Tokens fill a block and a part of the next. Heads and units differ from the warm-up's. 1 and 2 are fixed."""
    if size <= 2:
        return size
    return size % 7 + (BLOCK + 1 if size >= WARM_UP_TOKENS else 3)


def shrink(arguments: dict[str, Tensor | None]) -> list[Tensor | None]:
    """The same arguments with few tokens, heads and units."""
    small: list[Any] = []
    for name, tensor in arguments.items():
        if tensor is not None:
            part = tensor[tuple(slice(few(size)) for size in tensor.shape[:-1])]
            tensor = part.clone() if tensor.is_contiguous() else part
            if name in LOWEST_INDEX:
                tensor = torch.randint_like(tensor, LOWEST_INDEX[name], len(small[0]))
        small.append(tensor)
    return small


class Case(NamedTuple):
    """A region's function, its compiled form, and small arguments that one of its kernels fits."""

    function: Callable[..., Any]
    compiled: Callable[..., Any]
    tensors: list[Tensor | None]


def compiler(folder: Path, cases: list[Case], function: Callable[..., Any]) -> Callable[..., Any]:
    """For `compile_regions`. It compiles each new kernel for sm_90, and adds a case for it."""
    compiled = inductor(function)
    kernels: list[Kernel] = []

    def load(_: AsyncCompile, name: str, code: str, device_str: str) -> Kernel:
        kernels.append(Kernel(name, code, Path(tempfile.mkdtemp(dir=folder), "kernel.py")))
        return kernels[-1]

    def call(*tensors: Tensor | None) -> Any:
        kernels.clear()
        with mock.patch.object(AsyncCompile, "triton", load), mock.patch.object(Kernel, "run"):
            compiled(*tensors)  # These sizes choose the kernel, but are too large to interpret.
        if kernels:
            assert len(kernels) == 1, f"{function.__name__} has {len(kernels)} kernels"
            print(f"{function.__name__}: one kernel, {len(kernels[0].compile_for_sm_90())} bytes for sm_90")
            cases.append(Case(function, compiled, shrink(inspect.signature(function).bind(*tensors).arguments)))
        return function(*tensors)

    return call


def interpret(case: Case) -> None:
    """A kernel rounds only its results, so the function runs in float64."""
    wide = [tensor.double() if tensor is not None and tensor.is_floating_point() else tensor for tensor in case.tensors]
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        results = tree_leaves(case.compiled(*case.tensors))
    for found, right in zip(results, tree_leaves(case.function(*wide)), strict=True):
        torch.testing.assert_close(found, right.to(found.dtype), msg=lambda text: f"{case.function.__name__}: {text}")
    print(f"{case.function.__name__}: right in the interpreter")


def main() -> None:
    warnings.filterwarnings("error", "torch.compile failed")
    torch.manual_seed(0)
    cases: list[Case] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        config.patch(cpu_backend="triton", force_disable_caches=True),
        mock.patch.object(Tensor, "is_cuda", property(lambda _: True)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: ""),  # It would ask for a driver.
    ):
        for options in MODELS:
            architecture = Architecture(vocab_size=32_768, **SIZES, **options)
            model = LanguageModel(architecture, Routing(jitter=0.1), dtype=torch.bfloat16)
            compile_regions(model, torch.device("cpu"), partial(compiler, Path(folder), cases))
        for case in cases:  # Last, since the interpreter leaves Triton unable to compile.
            interpret(case)
    regions = {region.function for region in gc.get_objects() if type(region) is Region}
    missed = regions - {case.function for case in cases}
    assert not missed, f"no model here uses {sorted(function.__name__ for function in missed)}"


if __name__ == "__main__":
    main()
