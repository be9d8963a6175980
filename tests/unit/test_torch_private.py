"""torch may change a private name in any release. These tests say which, before a job does."""

import ast
import pickle
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import ROOT
from torch import nn

from nonuniform import torch_private

PYTHONS_OWN = {"_asdict", "_replace", "_fields", "_exit", "_run_exitfuncs"}


def test_no_other_file_uses_a_private_name():
    """Apart from those of its own classes, and those by which the DeepSpeed plug-in extends the stock engine."""
    used = []
    extending = set(ROOT.glob("moe/integrations/huggingface/trainer/*.py"))  # Of transformers and accelerate.
    for path in {*ROOT.glob("nonuniform/**/*.py"), *ROOT.glob("moe/**/*.py")} - extending:
        attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        own = [node for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")]
        known = PYTHONS_OWN | {node.attr for node in own}
        private = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}
        used += [path.name] * bool(private - known)
    assert used == ["torch_private.py"]


def test_a_gloo_group_gathers_into_one_tensor():
    store, outputs = dist.HashStore(), torch.zeros(2, 2)

    def member(index):
        group = torch_private.gloo_group(store, index, 2, {"hostname": "127.0.0.1"}, timedelta(seconds=20))
        gather = getattr(group, torch_private.ALL_GATHER_SINGLE)
        gather(outputs[index], torch.tensor([index + 1.0]), torch_private.all_gather_options()).wait()
        both_done.wait(20)

    both_done = threading.Barrier(2)
    other = threading.Thread(target=member, args=(1,))
    other.start()
    member(0)
    other.join(20)
    assert outputs.tolist() == [[1, 2], [1, 2]]


def test_finished_work_has_its_result():
    work = torch_private.finished_work([torch.ones(1)])
    assert work.wait() and work.get_future().value() == [torch.ones(1)]


def test_objects_are_unpickled_by_the_named_function():
    data = torch.frombuffer(bytearray(pickle.dumps("text")), dtype=torch.uint8)
    assert getattr(dist.distributed_c10d, torch_private.TENSOR_TO_OBJECT)(data, len(data), None) == "text"


def test_backward_follows_the_priority():
    order = []
    first, second = (torch.ones(1, requires_grad=True).clone() for _ in range(2))
    first.register_hook(lambda _: order.append("first"))
    second.register_hook(lambda _: order.append("second"))
    later = torch_private.backward_priority(second.grad_fn)
    assert torch_private.backward_priority(first.grad_fn) < later
    torch_private.set_backward_priority(first.grad_fn, later + 1)
    (first + second).backward()
    assert order == ["first", "second"]


def test_it_knows_which_nodes_backward_will_reach():
    leaves, seen = [torch.ones(1, requires_grad=True) for _ in range(2)], []
    wanted, other = (leaf.clone() for leaf in leaves)
    total = wanted + other
    total.register_hook(lambda _: seen.extend(torch_private.will_run(each.grad_fn) for each in (wanted, other)))
    torch.autograd.grad(total, leaves[0])
    assert seen == [True, False]


def test_it_knows_whether_a_leaf_accumulates():
    leaf, seen = torch.ones(1, requires_grad=True), []
    used = leaf.clone()
    used.register_hook(lambda _: seen.append(torch_private.will_accumulate(used.grad_fn.next_functions[0][0])))
    torch.autograd.grad(used, leaf, retain_graph=True)
    used.backward()
    assert seen == [False, True]


def test_a_varying_size_is_compiled_once():
    graphs, first = [], torch.ones(5, 3)
    doubled = torch.compile(lambda x: 2 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    torch_private.mark_varying(first, [0])
    assert [doubled(values).sum() for values in (first, torch.ones(7, 3))] == [30, 42] and len(graphs) == 1


def test_nested_tensors_are_mapped():
    assert torch_private.map_tensors(torch.neg, {"a": (torch.ones(()), "text")}) == {"a": (-1, "text")}


def test_it_knows_when_the_profiler_runs():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_a_slice_is_a_view_and_a_selection_is_not():
    values = torch.ones(3)
    assert torch_private.is_view(values[:2]) and not torch_private.is_view(values.index_select(0, torch.tensor([0])))


def test_persistent_buffers_are_those_of_the_state_dict():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("derived", torch.ones(1), persistent=False)
    assert [name for name, _ in torch_private.persistent_buffers(module)] == list(module.state_dict()) == ["kept"]


def test_the_base_classes_cover_their_families():
    assert all(issubclass(kind, torch_private.BatchNorm) for kind in (nn.BatchNorm1d, nn.SyncBatchNorm))
    assert all(issubclass(kind, torch_private.Dropout) for kind in (nn.Dropout, nn.Dropout2d, nn.AlphaDropout))


def test_tensors_are_divided_in_place():
    tensors = [torch.tensor([2.0]), torch.tensor([4.0], dtype=torch.float64)]
    torch_private.divide_all(tensors, 2)
    assert [tensor.item() for tensor in tensors] == [1, 2]


def test_the_cpus_attention_gives_its_log_sums_and_takes_them_back():
    heads = [torch.randn(3, 2, 5, dtype=torch.float64).transpose(0, 2).requires_grad_() for _ in range(3)]
    scores = torch.einsum("qhw,khw->hqk", *heads[:2]) / 2
    right, gradient = torch.einsum("hqk,khw->qhw", scores.softmax(2), heads[2]), torch.randn(5, 2, 3).double()
    with torch.no_grad():
        mixed, log_sums = torch_private.cpu_attention(heads, False, 0.5)
        found = torch_private.cpu_attention_backward([gradient, *heads, mixed], log_sums, False, 0.5)
    expected = [right, scores.logsumexp(2), *torch.autograd.grad(right, heads, gradient)]
    torch.testing.assert_close([mixed, log_sums, *found], expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_multiplies_by_the_transposed_weight():
    rows, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    assert torch_private.onednn_linear(rows, weight).equal(rows @ weight.T)


def test_a_scheduler_reports_the_rates_that_were_set():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], lr=1), 1)
    torch_private.set_last_rates(scheduler, [0.25])
    assert scheduler.get_last_lr() == pytest.approx([0.25])
