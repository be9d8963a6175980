"""Our `GPTModel` against Megatron's own, in one process with the same weights."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import ROOT, command, distance, fault, run_ranks, slow
from stock_megatron import (
    MODELS,
    SEQ_LEN,
    SIGMOID,
    VOCAB,
    described,
    stock_logits,
    stock_loss,
    stock_model,
    update_expert_bias,
    weights_of,
)

from moe.integrations.megatron import MegatronWeights, NonuniformGPTModel, stock_state_dict
from nonuniform import AdamW, Batching, InputError, Job, SeededWeights
from nonuniform.metrics.events import read_events
from nonuniform.state.model import find_shards

pytestmark = pytest.mark.usefixtures("megatron_on_cpu")
TOLERANCE, BATCH, LR = 1e-5, 5, 0.01
SAMPLES = torch.randint(VOCAB, (8 * BATCH, SEQ_LEN + 1), generator=torch.Generator().manual_seed(1))
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}


def train_rank(argument):
    """A user's loop. Workers have no shims: they fork from a process that never entered `stock_on_cpu`."""
    name, changes, steps, settings = json.loads(argument)
    config, arguments = described(name, **changes)
    model, folder = NonuniformGPTModel(config, **arguments), Path(settings["output"])
    initial = MegatronWeights(model, torch.load(folder.parent / "stock.pt"))
    # Without momentum or clipping, the first moment is the last step's gradient.
    optimizer = AdamW(LR, betas=(0.0, 0.95), eps=1e-3, weight_decay=0.1, clip=None)
    job = Job(model, optimizer, Batching(BATCH, BATCH), settings, initial=initial)
    for step in job.steps(steps):
        with step:
            for batch in step.micro_batches():
                samples = SAMPLES[batch.samples]
                with torch.no_grad():
                    torch.save(model(samples[:, :-1], batch), folder / f"logits-{step.number}-{job.rank}.pt")
                losses = model(samples[:, :-1], batch, labels=samples[:, 1:])
                step.backward(losses.sum(), count=len(losses))


def train(fork_server, tmp_path, name, tp, steps=1, faults=(), **changes):
    """Returns the stock model that the job started from, ours (for its names), and the job's events."""
    config, arguments = described(name)
    stock = stock_model(config, arguments)
    torch.save(stock.state_dict(), tmp_path / "stock.pt")
    parallel = {"dp": 1, "tp": tp, "device": "cpu"}
    settings = {"parallel": parallel, "faults": list(faults), "output": str(tmp_path / "run")}
    _, events = run_ranks(fork_server, train_rank, tp, json.dumps([name, changes, steps, settings]))
    return stock, NonuniformGPTModel(config, **arguments), events


def logits_of(tmp_path, step):
    return torch.cat([torch.load(file) for file in sorted(tmp_path.glob(f"run/logits-{step}-*.pt"))])


def of_kind(events, kind):
    return [event for event in events if event["event"] == kind]


@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in MODELS), ("Mixtral", RECOMPUTE)], ids=str)
def test_logits_and_gradients_at_tp_3_match_stock(megatron_fork_server, tmp_path, name, changes):
    stock, ours, events = train(megatron_fork_server, tmp_path, name, tp=3, **changes)
    shards = of_kind(events, "layout")[0]["shards"]
    assert sorted(shards["decoder.layers.0.self_attention.inner.heads"].values()) == [2, 3, 3]
    if name == "Mixtral":
        assert len(set(shards["decoder.layers.0.mlp.inner.experts"].values())) > 1

    errors = {"logits": distance(logits_of(tmp_path, 1), stock_logits(stock, SAMPLES[:BATCH, :-1]).detach())}
    (loss := stock_loss(stock, SAMPLES[:BATCH])).backward()
    assert of_kind(events, "step")[0]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    gradients, expected = stock_state_dict(ours, tmp_path / "run", "exp_avg"), dict(stock.named_parameters())
    assert gradients.keys() == expected.keys()
    errors |= {key: distance(gradients[key], parameter.grad) for key, parameter in expected.items()}
    worst = max(errors, key=errors.get)
    print(f"logits {errors['logits']:.1e}, worst {errors[worst]:.1e} in {worst}")
    assert errors[worst] <= TOLERANCE, worst


@pytest.mark.parametrize("name", ["Qwen", "DeepSeek's router"])
def test_resharding_from_4_to_3_to_1_then_exporting_agrees_with_megatron(megatron_fork_server, tmp_path, name):
    drains = [fault(2, 1, "drain"), fault(4, 0, "drain"), fault(4, 3, "drain")]
    stock, ours, events = train(megatron_fork_server, tmp_path, name, tp=4, steps=8, faults=drains)
    degrees = [len(layout["tp"][0]) for layout in of_kind(events, "layout")]
    assert len(of_kind(events, "fault")) == 3 and degrees[0] == 4 and 3 in degrees and degrees[-1] == 1

    # Megatron's model takes the same steps by itself, with torch's optimizer and its own counts for the bias.
    groups = [
        {"params": [p for p in stock.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, LR, betas=(0.0, 0.95), eps=1e-3)
    for event, samples in zip(of_kind(events, "step"), SAMPLES.split(BATCH), strict=True):
        optimizer.zero_grad()
        (loss := stock_loss(stock, samples)).backward()
        assert event["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
        optimizer.step()
        update_expert_bias(stock)

    exported = stock_model(*described(name))
    exported.load_state_dict(stock_state_dict(ours, tmp_path / "run"))
    error = distance(*(stock_logits(model, SAMPLES[:, :-1]).detach() for model in (exported, stock)))
    print(f"logits of the export {error:.1e}")
    assert error <= TOLERANCE
    for key, tensor in weights_of(stock).items():
        assert distance(weights_of(exported)[key], tensor) <= TOLERANCE, key


def test_it_is_megatrons_model_and_holds_no_whole_weight():
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer.transformer_layer import TransformerLayer

    config, _ = described("Mixtral", hidden_size=4096, ffn_hidden_size=1 << 20, moe_ffn_hidden_size=1 << 20)
    model = NonuniformGPTModel(config, 1 << 24, 8, position_embedding_type="rope")
    assert isinstance(model, GPTModel) and all(isinstance(layer, TransformerLayer) for layer in model.decoder.layers)
    assert sum(parameter.numel() for parameter in model.parameters()) == (5 + 2 * 7) * 4096  # Norms and routers.
    with pytest.raises(InputError, match=r"job\.save"):
        model.sharded_state_dict()
    with pytest.raises(InputError, match="no positions or mask"):
        model(SAMPLES, torch.arange(SEQ_LEN + 1), None)


def test_seeded_weights_follow_the_configs_distributions():
    config, arguments = described("Qwen", hidden_size=256, init_method_std=0.1, embedding_init_method_std=0.5)
    tensors = {
        t.name: t for shard in find_shards(NonuniformGPTModel(config, **arguments)) for t in shard.tensors.values()
    }
    expected = {"embedding.rows.weight": 0.5, "heads.query": 0.1, "heads.output": 0.05, "heads.query_bias": 0}
    expected |= {"columns.up": 0.1, "columns.down": 0.05, "experts.gate_up": 0.1, "experts.down": 0.05}
    for ending, std in expected.items():
        tensor = next(tensor for name, tensor in tensors.items() if name.endswith(ending))
        drawn = SeededWeights(0).read(tensor, "weight", torch.arange(tensor.count).numpy())
        assert drawn.std().item() == pytest.approx(std, rel=0.05), ending


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_dropout": 1.0},
        {"attention_dropout": -0.1},
        {"moe_token_drop_policy": "random"},
        {"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": 1.0} | SIGMOID,
        {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
        {"moe_router_load_balancing_type": ["seq_aux_loss", "global_aux_loss"], "moe_aux_loss_coeff": [0.1, 0.1]},
        {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32},
        {"context_parallel_size": 2},
        {"multi_latent_attention": True},
        {"window_size": (4, 0)},
        {"layernorm_zero_centered_gamma": True},
        {"mtp_num_layers": 1},
        {"fp16": True},
        {"init_method": torch.nn.init.xavier_uniform_},
        {"moe_layer_freq": [1]},
        {"moe_router_topk": 8},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_unsupported_field_is_refused_by_name(change):
    config, arguments = described("Mixtral", **change)
    with pytest.raises(InputError, match=next(iter(change))):
        NonuniformGPTModel(config, **arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": True},
        {"position_embedding_type": "yarn"},
        {"post_process": False},
        {"rotary_percent": 0.4},
        {"typo": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_unsupported_argument_is_refused_by_name(change):
    config, arguments = described("Mixtral")
    with pytest.raises(InputError, match=next(iter(change))):
        NonuniformGPTModel(config, **arguments | change)


def test_a_config_tuned_for_stock_megatron_is_taken_with_a_word_on_its_layout():
    tuned = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "moe_token_dispatcher_type": "alltoall"}
    config, arguments = described("Mixtral", **tuned, bf16=True, moe_grouped_gemm=True, bias_activation_fusion=True)
    with pytest.warns(UserWarning, match="not tensor_model_parallel_size"):
        model = NonuniformGPTModel(config, **arguments, pre_process=True, parallel_output=False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert config.sequence_parallel and config.activation_func is F.silu  # The caller's config is left alone.


@pytest.mark.parametrize("faults", [[], *slow([fault(2, 0, "drain")])], ids=["unbroken", "without rank 0"])
def test_the_documented_example_counts_only_its_labels_and_converts_once(tmp_path, faults):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/megatron.md").read_text(), re.DOTALL))
    (tmp_path / "train.py").write_text(
        code.replace('"output": "runs/gpt"', f'"output": "runs/gpt", "faults": {faults}')
    )
    result = command("run", "--nproc", 3, "train.py", cwd=tmp_path, timeout=240)
    assert result.returncode == 0, result.stderr
    events = list(read_events(tmp_path / "runs/gpt"))
    assert [event["tokens"] for event in of_kind(events, "step")] == [8 * (16 - 4)] * 10
    assert len(of_kind(events, "layout")[0]["experts"]) == 2
    assert [event["rank"] for event in of_kind(events, "left")] == [each["rank"] for each in faults]
    assert result.stdout.count("stock logits: [2, 16, 101]") == 1
