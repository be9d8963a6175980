"""`call_nccl.py LIBRARY` makes each of the product's calls into NCCL, through the real bindings, on nccl.c."""

import ctypes
import sys
from types import SimpleNamespace

import torch
from stand_in.streams import Cuda

from nonuniform.comm import gpu, nccl

library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
gpu.cuda = Cuda(list)
mail = {}
generation = SimpleNamespace(
    check=lambda: None,
    post=lambda key, value, ranks: mail.update({key: value}),
    fetch=mail.get,
    fail=lambda reason: print("failed:", reason, flush=True),
)
nccl.check_library()
communicators = nccl.NcclCommunicators(generation, torch.device("cpu"))
communicator = communicators.connect("name", [4, 5, 6], 0, for_tokens=False)
communicator.all_to_all(torch.empty(3, dtype=torch.int64), torch.tensor([1, 2, 3]), [0, 3, 0], [1, 0, 2]).wait()
communicator.all_reduce(torch.ones(5, dtype=torch.bfloat16)).wait()
communicator.broadcast(torch.ones(5, dtype=torch.float64), 2).wait()
library.break_network()
communicators.watch()
communicators.abort()
