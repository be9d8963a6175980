"""Two MoE layers on padded and masked samples: as a step API loop, and in one float64 process of plain torch."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe import ExpertPolicy, Routing
from moe.layers.experts import Experts
from moe.layers.mixture import MoELayer
from moe.layers.router import Router
from nonuniform import AdamW, Batching, Job
from nonuniform.state.model import ModelState
from nonuniform.state.seeded import SeededWeights

LAYERS, HIDDEN, WIDTH, EXPERTS, TOP_K, SEQ_LEN, BATCH = 2, 6, 5, 7, 2, 11, 5
AUX, Z, BIAS_RATE, LR = 0.5, 0.1, 0.01, 0.01


def samples(positions):
    """Inputs [samples, seq_len, hidden], and which tokens are real and which count. Some samples are all padding."""
    values, real, kept = np.empty((len(positions), SEQ_LEN, HIDDEN)), *np.empty((2, len(positions), SEQ_LEN), bool)
    for row, position in enumerate(positions):
        random = np.random.default_rng(position)
        values[row] = random.normal(size=(SEQ_LEN, HIDDEN))
        real[row] = np.arange(SEQ_LEN) < (random.integers(3, SEQ_LEN + 1) if position % 4 != 1 else 0)
        kept[row] = real[row] & (random.random(SEQ_LEN) < 0.4)
    return map(torch.from_numpy, (values, real, kept))


def build(scope):
    routing = Routing(aux_loss_coef=AUX, z_loss_coef=Z, bias_update_rate=BIAS_RATE, aux_loss_scope=scope)
    options, layers = {"dtype": torch.float64, "init_std": 0.5}, nn.ModuleList()
    for index in range(LAYERS):
        router = Router(HIDDEN, EXPERTS, TOP_K, routing, normalise=False, key=(index,), layers=LAYERS, **options)
        experts = Experts(EXPERTS, HIDDEN, WIDTH, ExpertPolicy(2, 1), on_counts=router.update_bias, **options)
        layers.append(MoELayer(router, experts))
    return layers


def loop(arguments):
    given = json.loads(arguments)
    model, attempts = build(given["scope"]), []
    job = Job(model, AdamW(LR, (0.9, 0.95), 1e-8, 0.0, None), Batching(BATCH, given["micro_batch"]), given["settings"])
    for step in job.steps(given["steps"]):
        attempts.append(step.number)
        with step:
            if given["expect"]:
                _, real, kept = samples(step.samples)
                step.expect(count=kept.sum(), tokens=real.sum())
            for batch in step.micro_batches():
                values, real, kept = samples(batch.samples)
                tokens = batch.tokens(SEQ_LEN, real.long() - 1)
                hidden, kept = values.flatten(0, 1)[tokens.mine].requires_grad_(), kept.flatten()[tokens.mine]
                hidden = hidden + model[0](hidden, tokens)
                hidden = hidden + checkpoint(model[1], hidden, tokens, use_reentrant=True)
                step.backward(hidden[kept].square().sum(), kept.sum())
    if job.is_leader:
        Path(given["settings"]["output"], "attempts.json").write_text(json.dumps(attempts))


class OneProcess:
    """Only the first weights come from the project. Each sample is cut to its real tokens, so there is no padding."""

    def __init__(self, scope):
        model, self.scope, self.weights, self.steps = build(scope), scope, {}, []
        for _, tensor in ModelState(model, (), 0, torch.device("cpu")).tensors():
            if ".experts." in tensor.name:
                self.weights[tensor.name] = SeededWeights(0).read(tensor, "weight", np.arange(EXPERTS)).double()
        self.weights |= {f"{index}.router.weight": layer.router.weight.detach() for index, layer in enumerate(model)}
        trained = [weight.requires_grad_() for weight in self.weights.values()]
        self.optimizer = torch.optim.AdamW(trained, LR, (0.9, 0.95), 1e-8, 0.0)
        self.biases = torch.zeros(LAYERS, EXPERTS)
        self.shares = torch.full((LAYERS, EXPERTS), 1 / EXPERTS, dtype=torch.float64)

    def step(self):
        values, real, kept = samples(range(len(self.steps) * BATCH, (len(self.steps) + 1) * BATCH))
        counts, loss, aux, z = torch.zeros(LAYERS, EXPERTS, dtype=torch.float64), 0, 0, 0
        for sample in real.any(1).nonzero()[:, 0]:
            x = values[sample][real[sample]]
            for layer in range(LAYERS):
                logits = x @ self.weights[f"{layer}.router.weight"].T
                p = logits.softmax(1)
                chosen = F.one_hot((p + self.biases[layer]).topk(TOP_K).indices, EXPERTS).sum(1).double()
                counts[layer] += chosen.sum(0)
                f = chosen.mean(0) / TOP_K if self.scope == "sequence" else self.shares[layer]
                aux = aux + EXPERTS * (f * p.mean(0)).sum() * len(x) / real.sum() / LAYERS
                z = z + logits.logsumexp(1).square().sum() / real.sum() / LAYERS
                gate, up = torch.einsum("th,eih->tei", x, self.weights[f"{layer}.experts.gate_up"]).chunk(2, -1)
                inner = F.silu(gate) * up * (p * chosen)[..., None]
                x = x + torch.einsum("tei,ehi->th", inner, self.weights[f"{layer}.experts.down"])
            loss = loss + x[kept[sample][real[sample]]].square().sum() / kept.sum()
        self.optimizer.zero_grad()
        (loss + AUX * aux + Z * z).backward()
        norm = torch.cat([weight.grad.flatten() for weight in self.weights.values()]).norm()
        self.optimizer.step()
        self.biases += BIAS_RATE * (counts.mean(1, keepdim=True) - counts).sign().float()
        self.shares = counts / counts.sum(1, keepdim=True)
        figures = {"loss": loss, "grad_norm": norm, "aux_loss": aux, "z_loss": z}
        self.steps.append({key: value.item() for key, value in figures.items()} | {"counts": counts.tolist()})
