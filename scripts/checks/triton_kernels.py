"""Check, with no GPU, that each fused region becomes one Triton kernel, and that it compiles for an H100.

The roofline counts on the first. It needs `triton`, whose presence changes what other libraries import, so .ci/run
installs it apart. The kernels are those that the compiler writes for CPU tensors; for a GPU it may split a long sum.
"""

import ast
import re
import runpy
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config
from torch._inductor.exc import InductorError
from torch._inductor.graph import GraphLowering
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from moe import Architecture, LanguageModel, Routing
from nonuniform.fusion import compile_regions, inductor

IMPORTS = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""


def generate() -> dict[str, str]:
    """The compiler's code for each region, in bfloat16."""
    generated: dict[str, str] = {}

    def compiler(function: Callable[..., Any]) -> Callable[..., Any]:
        def keep(graph: GraphLowering) -> None:
            generated[function.__name__] = graph.codegen()[0].value
            raise NotImplementedError("there is no device to load it on")

        def call(*tensors: Any) -> Any:
            if function.__name__ not in generated:
                with mock.patch.object(GraphLowering, "compile_to_module", keep):
                    with suppress(InductorError, BackendCompilerFailed):
                        inductor(function)(*tensors)
                    assert function.__name__ in generated, f"{function.__name__} gave no code"
            return function(*tensors)

        return call

    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1, "num_experts_per_tok": 8}
    with (
        config.patch(cpu_backend="triton", force_disable_caches=True),
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: ""),  # It would ask for a driver.
    ):
        for family in ("olmoe", "mixtral"):
            architecture = Architecture(model_type=family, vocab_size=32_768, **sizes)
            model = LanguageModel(architecture, Routing(jitter=0.1), dtype=torch.bfloat16)
            compile_regions(model, torch.device("cpu"), compiler)
    return generated


def compile_for_sm_90(code: str, path: Path) -> bytes:
    """Triton reads a kernel's source from a file, which goes to `path`."""
    kernels = re.findall(r"@triton.jit\ndef (\w+)(.*?)'''", code, re.DOTALL)
    assert len(kernels) == 1, f"{path.stem} has {len(kernels)} kernels"
    name, rest = kernels[0]
    path.write_text(f"{IMPORTS}@triton.jit\ndef {name}{rest}")
    signature = ast.literal_eval(re.findall(r"'signature': (\{.*?\})", code)[0])
    blocks = {argument: 32 for argument, kind in signature.items() if kind == "constexpr"}
    source = ASTSource(runpy.run_path(str(path))[name], signature, blocks)
    stages = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
    assert "overflow<" not in stages["ttir"], "the router's jitter needs integers that wrap"
    return stages["cubin"]


if __name__ == "__main__":
    warnings.filterwarnings("error", "torch.compile failed")
    with tempfile.TemporaryDirectory() as folder:
        for region, code in generate().items():
            print(f"{region}: one kernel, {len(compile_for_sm_90(code, Path(folder, f'{region}.py')))} bytes for sm_90")
