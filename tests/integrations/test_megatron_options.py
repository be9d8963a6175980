"""What Megatron's own examples set: layer specs, dropout, `aux_loss` and a capacity factor, against stock Megatron."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from harness import distance, fault, of_kind, run_ranks, slow
from stock_megatron import (
    SEQ_LEN,
    VOCAB,
    block_spec,
    described,
    our_masks,
    stock_logits,
    stock_loss,
    stock_model,
    update_expert_bias,
    weights_of,
)

from moe.integrations.megatron import MegatronWeights, NonuniformGPTModel, stock_state_dict
from moe.integrations.megatron.options import SAME_RESULT
from moe.integrations.megatron.versions import SHRINKS_SEQUENCE_LOSS, gpt_layer_specs
from nonuniform import AdamW, Batching, Job

pytestmark = [
    pytest.mark.usefixtures("megatron_on_cpu"),
    pytest.mark.filterwarnings("ignore:.*will depend on the layout"),
]
TOLERANCE, BATCH = 1e-5, 6
SAMPLES = torch.randint(VOCAB, (BATCH, SEQ_LEN + 1), generator=torch.Generator().manual_seed(1))
MASKED = SAMPLES[:, 1:].masked_fill(torch.arange(SEQ_LEN) < torch.arange(BATCH)[:, None], -100)
AUX = {"moe_router_load_balancing_type": "aux_loss"}
BOTH = {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"], "moe_aux_loss_coeff": [0.3, 0.1]}
CAPACITY = {"moe_expert_capacity_factor": 0.8}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.25}
PER_TOKEN = {"calculate_per_token_loss": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
FUSED_GELU = {"bias_activation_fusion": True, "activation_func": F.gelu, "add_bias_linear": True}
local_spec = gpt_layer_specs.get_gpt_layer_local_spec


class Case(NamedTuple):
    name: str
    changes: dict
    spec: Callable = block_spec
    """Makes the layer spec from the config."""
    micro_batch: int = BATCH
    labels: torch.Tensor = SAMPLES[:, 1:]
    recomputed: bool = False
    """Only in our model, since stock cannot recompute on a CPU."""
    training: bool = True


CASES = {
    "aux_loss": Case("Mixtral", AUX),
    "both losses, with groups and a bias": Case("DeepSeek's router", BOTH),
    "capacity": Case("Mixtral", AUX | CAPACITY),
    "capacity by position": Case("Qwen", CAPACITY | {"moe_token_drop_policy": "position"}),
    "capacity with padding": Case("Megatron's defaults", CAPACITY | {"moe_pad_expert_input_to_capacity": True}),
    "masked labels in three passes": Case("Mixtral", AUX | CAPACITY | PER_TOKEN, micro_batch=2, labels=MASKED),
    "dropout": Case("Megatron's defaults", DROPOUT),
    "dropout, recomputed": Case("Qwen", DROPOUT | {"softmax_scale": 0.2}, recomputed=True),
    "eval()": Case("Mixtral", AUX | DROPOUT, training=False),
    # These specs overrule the config, which has experts in the first of its two layers.
    "one spec with experts": Case("Megatron's defaults", {}, lambda config: local_spec(config.num_moe_experts)),
    "one spec without experts": Case("Megatron's defaults", {}, lambda _: local_spec()),
    "fused GELU": Case("no experts", FUSED_GELU | {"gated_linear_unit": False}),
    "fused GeGLU": Case("no experts", FUSED_GELU),
}


def our_model(chosen):
    config, arguments = described(chosen.name, **chosen.changes | (RECOMPUTE if chosen.recomputed else {}))
    return NonuniformGPTModel(config, chosen.spec(config), **arguments).train(chosen.training)


def take_a_step(argument):
    title, folder, dp, tp = json.loads(argument)
    chosen = CASES[title]
    model = our_model(chosen)
    initial = MegatronWeights(model, torch.load(Path(folder, "stock.pt")))
    settings = {"parallel": {"dp": dp, "tp": tp, "device": "cpu"}, "output": f"{folder}/run"}
    # Without momentum or clipping, the first moment is the gradient.
    optimizer = AdamW(0.01, betas=(0.0, 0.95), clip=None)
    job = Job(model, optimizer, Batching(BATCH, chosen.micro_batch), settings, initial=initial)
    for step in job.steps(1):
        with step:
            for batch in step.micro_batches():
                labels = chosen.labels[batch.samples]
                losses = model(SAMPLES[batch.samples, :-1], batch, labels)
                step.backward(losses.sum(), count=(labels.flatten()[batch.tokens(SEQ_LEN).mine] >= 0).sum())
    job.close()


def stock_gradients(stock, chosen):
    """Of the mean loss. With `calculate_per_token_loss`, Megatron sums all passes and then divides the gradients."""
    count = (chosen.labels >= 0).sum()
    early, late = (1, count) if stock.config.calculate_per_token_loss else (count, 1)
    for samples in torch.arange(BATCH).split(chosen.micro_batch):
        with our_masks(stock.config, samples.tolist()):
            logits = stock_logits(stock, SAMPLES[samples, :-1])
        (F.cross_entropy(logits, chosen.labels[samples].flatten(), reduction="sum") / early).backward()
    return {name: parameter.grad / late for name, parameter in stock.named_parameters()}


def assert_step_matches_stock(title, tmp_path, run, dp=1, tp=1):
    chosen = CASES[title]
    config, arguments = described(chosen.name, **chosen.changes)
    stock = stock_model(config, arguments, chosen.spec(config)).train(chosen.training)
    torch.save(stock.state_dict(), tmp_path / "stock.pt")
    result = run(json.dumps([title, str(tmp_path), dp, tp]))
    found, expected = stock_state_dict(our_model(chosen), tmp_path / "run", "exp_avg"), stock_gradients(stock, chosen)
    assert found.keys() == expected.keys()
    errors = {name: distance(found[name], expected[name]) for name in expected}
    worst = max(errors, key=errors.get)
    print(f"worst {errors[worst]:.1e} in {worst}")
    assert errors[worst] <= TOLERANCE, worst
    return result


@pytest.mark.parametrize("title", CASES)
def test_gradients_in_one_process_match_stock(tmp_path, title):
    assert_step_matches_stock(title, tmp_path, take_a_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "dp", "tp", "warned"),
    [
        ("both losses, with groups and a bias", 1, 3, 1),
        ("capacity by position", 1, 3, 1),
        ("masked labels in three passes", 1, 3, 1),
        ("masked labels in three passes", 3, 1, 1),
        ("dropout, recomputed", 1, 3, 0),
    ],
)
def test_gradients_on_three_ranks_match_stock(megatron_fork_server, tmp_path, title, dp, tp, warned):
    def run(argument):
        return run_ranks(megatron_fork_server, take_a_step, dp * tp, argument)[1]

    events = assert_step_matches_stock(title, tmp_path, run, dp, tp)
    assert sum("depend on the layout" in event["message"] for event in of_kind(events, "warning")) == warned


STEPS, LR = 5, 0.01
STREAM = torch.randint(VOCAB, (STEPS * BATCH, SEQ_LEN + 1), generator=torch.Generator().manual_seed(2))
STREAM_LABELS = STREAM[:, 1:].masked_fill(torch.arange(SEQ_LEN) < torch.arange(len(STREAM))[:, None] % 7, -100)
RUNS = {
    "dropout": Case("Mixtral", DROPOUT | PER_TOKEN),
    "all options, a sample a pass": Case("DeepSeek's router", DROPOUT | BOTH | CAPACITY | PER_TOKEN, micro_batch=1),
}


def train_through_a_kill(argument):
    title, folder = json.loads(argument)
    model = our_model(RUNS[title])
    initial = MegatronWeights(model, torch.load(Path(folder, "stock.pt")))
    settings = {
        "parallel": {"dp": 2, "tp": 2, "device": "cpu"},
        "faults": [fault(2, 0, phase="backward")],
        "output": f"{folder}/run",
    }
    optimizer = AdamW(LR, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.0, clip=None)
    job = Job(model, optimizer, Batching(BATCH, RUNS[title].micro_batch), settings, initial=initial)
    for step in job.steps(STEPS):
        with step:
            for batch in step.micro_batches():
                labels = STREAM_LABELS[batch.samples]
                losses = model(STREAM[batch.samples, :-1], batch, labels)
                step.backward(losses.sum(), count=(labels.flatten()[batch.tokens(SEQ_LEN).mine] >= 0).sum())


def train_stock(stock):
    """A sample a pass. Returns each step's mean loss over the labels that are not masked."""
    optimizer = torch.optim.AdamW(stock.parameters(), LR, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.0)
    losses = []
    for batch in torch.arange(len(STREAM)).split(BATCH):
        optimizer.zero_grad()
        total, count = 0.0, (STREAM_LABELS[batch] >= 0).sum().item()
        for samples in batch.split(1):
            with our_masks(stock.config, samples.tolist()):
                logits = stock_logits(stock, STREAM[samples, :-1])
            loss = F.cross_entropy(logits, STREAM_LABELS[samples].flatten(), reduction="sum")
            loss.backward()
            total += loss.item()
        for parameter in stock.parameters():
            parameter.grad /= count
        optimizer.step()
        update_expert_bias(stock)
        losses.append(total / count)
    return losses


@pytest.mark.parametrize("title", ["dropout", *slow("all options, a sample a pass")])
def test_a_run_through_a_kill_is_that_of_stock_with_the_same_masks(megatron_fork_server, tmp_path, title):
    chosen = RUNS[title]
    stock = stock_model(*described(chosen.name, **chosen.changes))
    torch.save(stock.state_dict(), tmp_path / "stock.pt")
    _, events = run_ranks(megatron_fork_server, train_through_a_kill, 4, json.dumps([title, str(tmp_path)]))
    assert [event["rank"] for event in of_kind(events, "failure")] == [0] and not of_kind(events, "rollback")
    assert [len(group) for group in of_kind(events, "layout")[-1]["tp"]] == [1, 2]

    losses = [event["loss"] for event in of_kind(events, "step")]
    assert losses == pytest.approx(train_stock(stock), rel=TOLERANCE)
    found = stock_state_dict(our_model(chosen), tmp_path / "run")
    errors = {name: distance(found[name], expected) for name, expected in weights_of(stock).items()}
    worst = max(errors, key=errors.get)
    print(f"weights after a kill {errors[worst]:.1e} in {worst}")
    assert errors[worst] <= TOLERANCE, worst


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (AUX, ["aux_loss"]),
        (CAPACITY, ["moe_expert_capacity_factor"]),
        (BOTH | CAPACITY, ["aux_loss", "moe_expert_capacity_factor"]),
        (DROPOUT | AUX | {"moe_aux_loss_coeff": 0.0}, []),
        (AUX | CAPACITY | {"moe_layer_freq": [0, 0]}, []),
    ],
)
def test_one_warning_names_what_depends_on_the_layout(changes, named):
    config, arguments = described("Mixtral", **changes)
    with warnings.catch_warnings(record=True, action="always") as caught:
        NonuniformGPTModel(config, **arguments)
    messages = [str(each.message) for each in caught if "depend on the layout" in str(each.message)]
    assert len(messages) == bool(named)
    assert [name for name in ("aux_loss", "moe_expert_capacity_factor") if name in "".join(messages)] == named


def test_masked_labels_need_a_per_token_loss_to_be_megatrons(tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "masked", Case("Mixtral", {}, micro_batch=2, labels=MASKED))
    torch.save(stock_model(*described("Mixtral")).state_dict(), tmp_path / "stock.pt")
    with pytest.warns(UserWarning, match="calculate_per_token_loss") as caught:
        take_a_step(json.dumps(["masked", str(tmp_path), 1, 1]))
    assert sum("calculate_per_token_loss" in str(each.message) for each in caught) == 1


def test_the_sequence_loss_that_old_releases_shrink_is_warned_of(tmp_path, monkeypatch):
    chosen = Case("Mixtral", PER_TOKEN)
    monkeypatch.setitem(CASES, "per token", chosen)
    config, arguments = described("Mixtral", **PER_TOKEN)
    config.moe_aux_loss_coeff *= BATCH if SHRINKS_SEQUENCE_LOSS else 1
    stock = stock_model(config, arguments)
    torch.save(stock.state_dict(), tmp_path / "stock.pt")
    with warnings.catch_warnings(record=True, action="always") as caught:
        take_a_step(json.dumps(["per token", str(tmp_path), 1, 1]))
        found = stock_state_dict(our_model(chosen), tmp_path / "run", "exp_avg")
    assert any("divides seq_aux_loss" in str(each.message) for each in caught) == SHRINKS_SEQUENCE_LOSS
    expected = stock_gradients(stock, chosen)
    assert max(distance(found[name], expected[name]) for name in expected) <= TOLERANCE


def test_deterministic_mode_is_not_promised():
    config, arguments = described("Mixtral", deterministic_mode=True)
    with pytest.warns(UserWarning, match="deterministic_mode"):
        NonuniformGPTModel(config, **arguments)


TRIED = {
    "use_cpu_initialization": False,
    "perform_initialization": False,
    "init_model_with_meta_device": True,
    "pipeline_dtype": torch.bfloat16,
    "autocast_dtype": torch.bfloat16,
    "transformer_impl": "local",
    "attention_softmax_in_fp32": False,
    "apply_query_key_layer_scaling": True,
    "deallocate_pipeline_outputs": True,
    "batch_p2p_comm": False,
    "bias_dropout_fusion": True,
    "masked_softmax_fusion": True,
}


@pytest.mark.parametrize("name", TRIED)
def test_a_field_without_effect_has_none_in_stock_either(name):
    """The rest of `SAME_RESULT` needs a GPU or more ranks."""
    assert name in SAME_RESULT and getattr(described("Qwen")[0], name) != TRIED[name]
    gradients = []
    for changes in ({}, {name: TRIED[name]}):
        stock = stock_model(*described("Qwen", **changes))
        stock_loss(stock, SAMPLES).backward()
        gradients.append([parameter.grad for parameter in stock.parameters()])
    assert max(map(distance, *gradients)) <= TOLERANCE
