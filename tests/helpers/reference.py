"""The step that one process would take: whole float64 tensors, plain torch, no code shared with the model."""

import math
import pkgutil

import numpy as np
import torch
import torch.nn.functional as F

from moe.data.mixture import samples_of
from nonuniform.state.model import ModelState
from nonuniform.state.seeded import keyed_generator
from nonuniform.state.sharded import ReplicatedTensor


def initial_weights(setup):
    """Only the starting values come from the project."""
    model, source = pkgutil.resolve_name(setup.recipe)(setup)
    weights = {}
    for _, tensor in ModelState(model, (), 0, torch.device("cpu")).tensors():
        values = source.read(tensor, "weight", np.arange(tensor.count)).to(tensor.dtype)
        weights[tensor.name] = values.view(tensor.parameter.shape) if isinstance(tensor, ReplicatedTensor) else values
    return weights


class Reference:
    def __init__(self, setup):
        self.config, self.sizes, train = setup.config, setup.config.model, setup.config.train
        self.samples = samples_of(setup.tokens, setup.config.data.seq_len, setup.config.data.shuffle, train.seed)
        start = initial_weights(setup)
        self.biases = {name: values for name, values in start.items() if name.endswith("bias")}
        self.weights = {name: v.double().requires_grad_() for name, v in start.items() if name not in self.biases}
        groups = [
            {"params": [w for name, w in self.weights.items() if ("norm" in name) == plain], "weight_decay": decay}
            for plain, decay in ((True, 0.0), (False, train.weight_decay))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=train.betas, eps=train.eps, foreach=False)
        self.steps, self.position = [], 0

    def step(self, size):
        """Train on the next `size` samples."""
        train, positions = self.config.train, range(self.position, self.position + size)
        self.position += size
        self.optimizer.zero_grad()
        loss, router_loss, counts = self.losses(torch.from_numpy(self.samples.batch(positions)), positions)
        (loss + router_loss).backward()
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), train.grad_clip or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = lr = self.learning_rate(len(self.steps) + 1)
        self.optimizer.step()
        for name, tokens in counts.items():
            direction = torch.sign(tokens.double().mean() - tokens).float()
            self.biases[name] = self.biases[name] + self.config.router.bias_update_rate * direction
        tokens = [count.tolist() for count in counts.values()]
        self.steps.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": lr, "counts": tokens})

    def learning_rate(self, step):
        train = self.config.train
        if step <= train.warmup_steps:
            return train.lr * step / train.warmup_steps
        angle = math.pi * (step - train.warmup_steps - 1) / (train.steps - train.warmup_steps)
        return train.lr if train.schedule == "constant" else train.lr * math.cos(angle / 2) ** 2

    def state(self, name, field):
        if name in self.biases:
            return self.biases[name]
        weight = self.weights[name]
        return weight.detach() if field == "weight" else self.optimizer.state[weight][field]

    def losses(self, ids, positions=None):
        """Cross-entropy, router losses, and tokens per expert. `positions` is None in a validation."""
        sizes, w = self.sizes, self.weights
        table = w["embedding.rows.weight"].flatten(0, 1)
        x = F.embedding(ids[:, :-1], table, padding_idx=sizes.pad_token_id)
        router_losses, counts = [], {}
        for index in range(sizes.num_hidden_layers):
            layer = f"layers.{index}"
            x = x + self.attention(self.norm(x, w[f"{layer}.attention_norm.weight"]), f"{layer}.attention")
            y = self.norm(x, w[f"{layer}.mlp_norm.weight"])
            if index in sizes.mlp_only_layers:
                x = x + self.mlp(y, f"{layer}.mlp")
                continue
            mixed, loss, counts[f"{layer}.mlp.router.bias"] = self.mixture(y, index, positions)
            router_losses.append(loss)
            x = x + mixed + (self.mlp(y, f"{layer}.mlp.shared") if sizes.shared_expert_intermediate_size else 0)
        head = table if sizes.tie_word_embeddings else w["head.rows.weight"].flatten(0, 1)
        logits = self.norm(x, w["norm.weight"]) @ head.T
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        return loss, sum(router_losses) / max(len(router_losses), 1), counts

    def norm(self, x, weight):
        return x / (x.square().mean(-1, keepdim=True) + self.sizes.rms_norm_eps).sqrt() * weight

    def mlp(self, x, name):
        gate, up, down = (self.weights[f"{name}.columns.{part}"].flatten(0, 1) for part in ("gate", "up", "down"))
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down

    def attention(self, x, name):
        sizes, w, length = self.sizes, self.weights, x.shape[1]
        parts = ("heads.query", "kv_heads.key", "kv_heads.value")
        q, k, v = (torch.einsum("bsh,ndh->bsnd", x, w[f"{name}.{part}"]) for part in parts)
        if sizes.model_type == "qwen3_moe":
            q, k = self.norm(q, w[f"{name}.query_norm.weight"]), self.norm(k, w[f"{name}.key_norm.weight"])
        elif sizes.model_type == "olmoe":
            q = self.norm(q.flatten(2), w[f"{name}.heads.norm"].flatten()).view_as(q)
            k = self.norm(k.flatten(2), w[f"{name}.kv_heads.norm"].flatten()).view_as(k)
        if sizes.clip_qkv:
            q, k, v = (t.clamp(-sizes.clip_qkv, sizes.clip_qkv) for t in (q, k, v))
        half = sizes.head_size // 2
        angles = torch.arange(length)[:, None, None] * sizes.rope_theta ** (-torch.arange(half).double() / half)
        q, k = (torch.complex(t[..., :half], t[..., half:]) * torch.exp(1j * angles) for t in (q, k))
        k, v = (t.repeat_interleave(sizes.num_attention_heads // sizes.kv_heads, 2) for t in (k, v))
        scores = torch.einsum("bsnd,btnd->bnst", q, k.conj()).real / math.sqrt(sizes.head_size)
        scores = scores.masked_fill(torch.ones(length, length).triu(1).bool(), -math.inf)
        return torch.einsum(
            "bsnd,ndh->bsh", torch.einsum("bnst,btnd->bsnd", scores.softmax(-1), v), w[f"{name}.heads.output"]
        )

    def mixture(self, x, index, positions):
        sizes, routing, w, name = self.sizes, self.config.router, self.weights, f"layers.{index}.mlp"
        seen = x
        if routing.jitter and positions is not None:
            streams = [keyed_generator(self.config.train.seed, "router", index, sample) for sample in positions]
            noise = [stream.uniform(1 - routing.jitter, 1 + routing.jitter, x.shape[1:]) for stream in streams]
            seen = x * torch.tensor(np.array(noise))
        logits = seen @ w[f"{name}.router.weight"].T
        p = logits.softmax(-1)
        top = (p + self.biases[f"{name}.router.bias"]).topk(sizes.num_experts_per_tok).indices
        chosen = F.one_hot(top, sizes.num_experts).sum(2)
        gates = p * chosen
        if sizes.norm_topk_prob or sizes.model_type == "mixtral":
            gates = gates / gates.sum(-1, keepdim=True)
        gate, up = torch.einsum("bsh,eih->bsei", x, w[f"{name}.experts.gate_up"]).chunk(2, -1)
        mixed = torch.einsum("bsei,ehi->bsh", F.silu(gate) * up * gates[..., None], w[f"{name}.experts.down"])
        f = chosen.double().mean(1) / sizes.num_experts_per_tok
        balance = sizes.num_experts * (f * p.mean(1)).sum(-1).mean()
        loss = routing.aux_loss_coef * balance + routing.z_loss_coef * logits.logsumexp(-1).square().mean()
        return mixed, loss, chosen.sum((0, 1))
