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


def is_plain(name):
    """Whether a weight is free of weight decay."""
    return "norm" in name or name.endswith(("bias", "sink"))


class Reference:
    def __init__(self, setup):
        self.config, self.sizes, train = setup.config, setup.config.model, setup.config.train
        self.samples = samples_of(setup.tokens, setup.config.data.seq_len, setup.config.data.shuffle, train.seed)
        start = initial_weights(setup)
        self.biases = {name: values for name, values in start.items() if name.endswith("router.bias")}
        self.weights = {name: v.double().requires_grad_() for name, v in start.items() if name not in self.biases}
        groups = [
            {"params": [w for name, w in self.weights.items() if is_plain(name) == plain], "weight_decay": decay}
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
            x = x + self.attention(self.norm(x, w[f"{layer}.attention_norm.weight"]), index)
            y = self.norm(x, w[f"{layer}.mlp_norm.weight"])
            if index in sizes.mlp_only_layers or sizes.model_type in ("llama", "qwen3"):
                x = x + self.mlp(y, f"{layer}.mlp")
                continue
            mixed, loss, counts[f"{layer}.mlp.router.bias"] = self.mixture(y, index, positions)
            router_losses.append(loss)
            x = x + mixed + (self.shared(y, f"{layer}.mlp.shared") if sizes.shared_expert_intermediate_size else 0)
        head = table if sizes.tie_word_embeddings else w["head.rows.weight"].flatten(0, 1)
        logits = self.norm(x, w["norm.weight"]) @ head.T
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        return loss, sum(router_losses) / max(len(router_losses), 1), counts

    def norm(self, x, weight, eps=None):
        return x / (x.square().mean(-1, keepdim=True) + (eps or self.sizes.rms_norm_eps)).sqrt() * weight

    def mlp(self, x, name):
        gate, up, down = (self.weights[f"{name}.columns.{part}"].flatten(0, 1) for part in ("gate", "up", "down"))
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down

    def shared(self, x, name):
        if self.sizes.model_type == "qwen2_moe":
            return self.mlp(x, f"{name}.mlp") * (x @ self.weights[f"{name}.gate"].T).sigmoid()
        return self.mlp(x, name)

    def attention(self, x, index):
        sizes, w, name = self.sizes, self.weights, f"layers.{index}.attention"
        q, k, v = self.latent_heads(x, name) if sizes.model_type == "deepseek_v3" else self.heads(x, name)
        scores = torch.einsum("bsnd,btnd->bnst", q, k) / math.sqrt(q.shape[-1])
        behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        usually = sizes.model_type != "gpt_oss" or index % 2 == 0
        slides = sizes.layer_types[index] == "sliding_attention" if sizes.layer_types else usually
        window = sizes.sliding_window if slides and sizes.sliding_window else math.inf
        scores = scores.masked_fill((behind < 0) | (behind >= window), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sizes.model_type == "gpt_oss":
            total = torch.logaddexp(total, w[f"{name}.heads.sink"][:, :, None])
        mixed = torch.einsum("bnst,btnd->bsnd", (scores - total).exp(), v)
        output = torch.einsum("bsnd,ndh->bsh", mixed, w[f"{name}.heads.output"])
        return output + w[f"{name}.output_bias"] if sizes.attention_bias and sizes.model_type != "qwen2_moe" else output

    def heads(self, x, name):
        sizes, w = self.sizes, self.weights
        q, k, v = (
            torch.einsum("bsh,ndh->bsnd", x, w[f"{name}.{part}"])
            + (w[f"{name}.{part}_bias"] if sizes.attention_bias else 0)
            for part in ("heads.query", "kv_heads.key", "kv_heads.value")
        )
        if sizes.model_type in ("qwen3_moe", "qwen3"):
            q, k = self.norm(q, w[f"{name}.query_norm.weight"]), self.norm(k, w[f"{name}.key_norm.weight"])
        elif sizes.model_type == "olmoe":
            q = self.norm(q.flatten(2), w[f"{name}.heads.norm"].flatten()).view_as(q)
            k = self.norm(k.flatten(2), w[f"{name}.kv_heads.norm"].flatten()).view_as(k)
        if sizes.clip_qkv:
            q, k, v = (t.clamp(-sizes.clip_qkv, sizes.clip_qkv) for t in (q, k, v))
        k, v = (t.repeat_interleave(sizes.num_attention_heads // sizes.kv_heads, 2) for t in (k, v))
        return self.rotate(q), self.rotate(k), v

    def latent_heads(self, x, name):
        sizes, w, plain = self.sizes, self.weights, self.sizes.qk_nope_head_dim

        def down(part):
            return F.linear(x, w[f"{name}.{part}.weight"], w[f"{name}.{part}.bias"] if sizes.attention_bias else None)

        source = self.norm(down("query_down"), w[f"{name}.query_norm.weight"], 1e-6) if sizes.q_lora_rank else x
        q = torch.einsum("bsr,ndr->bsnd", source, w[f"{name}.heads.query"])
        latent, shared = down("key_value_down").split([sizes.kv_lora_rank, sizes.qk_rope_head_dim], -1)
        latent = self.norm(latent, w[f"{name}.key_value_norm.weight"], 1e-6)
        kv = torch.einsum("bsr,ndr->bsnd", latent, w[f"{name}.heads.key_value"])
        shared = self.rotate(shared[:, :, None]).expand(-1, -1, sizes.num_attention_heads, -1)
        q = torch.cat([q[..., :plain], self.rotate(q[..., plain:])], -1)
        if sizes.rope_scaling and sizes.rope_scaling.mscale_all_dim:
            q = q * (1 + 0.1 * sizes.rope_scaling.mscale_all_dim * math.log(sizes.rope_scaling.factor)) ** 2
        return q, torch.cat([kv[..., :plain], shared], -1), kv[..., plain:]

    def rotate(self, x):
        """[samples, seq_len, heads, width]. The features come back in another order, which no product notices."""
        pairs = torch.complex(*((x[..., ::2], x[..., 1::2]) if self.sizes.rope_interleave else x.chunk(2, -1)))
        frequencies, length = rotary_frequencies(self.sizes, pairs.shape[-1])
        turned = pairs * length * torch.exp(1j * torch.arange(x.shape[1])[:, None, None] * frequencies)
        return torch.view_as_real(turned).flatten(-2)

    def mixture(self, x, index, positions):
        sizes, routing, w, name = self.sizes, self.config.router, self.weights, f"layers.{index}.mlp"
        seen = x
        if routing.jitter and positions is not None:
            streams = [keyed_generator(self.config.train.seed, "router", index, sample) for sample in positions]
            noise = [stream.uniform(1 - routing.jitter, 1 + routing.jitter, x.shape[1:]) for stream in streams]
            seen = x * torch.tensor(np.array(noise))
        logits = seen @ w[f"{name}.router.weight"].T
        if sizes.model_type == "gpt_oss":
            logits = logits + w[f"{name}.router.logit_bias"]
        scores = logits.sigmoid() if sizes.model_type == "deepseek_v3" else logits.softmax(-1)
        p = scores / scores.sum(-1, keepdim=True)
        merits = (scores + self.biases[f"{name}.router.bias"]).unflatten(-1, (sizes.n_group, -1))
        if sizes.n_group > 1:
            places = merits.topk(2).values.sum(-1).argsort(descending=True).argsort()
            merits = merits.masked_fill(places[..., None] >= sizes.topk_group, -math.inf)
        chosen = F.one_hot(merits.flatten(-2).topk(sizes.num_experts_per_tok).indices, sizes.num_experts).sum(2)
        gates = scores * chosen
        if sizes.norm_topk_prob or sizes.model_type == "mixtral":
            gates = gates / gates.sum(-1, keepdim=True)
        mixed = (self.experts(x, f"{name}.experts") * gates[..., None]).sum(2) * sizes.routed_scaling_factor
        f = chosen.double().mean(1) / sizes.num_experts_per_tok
        balance = sizes.num_experts * (f * p.mean(1)).sum(-1).mean()
        loss = routing.aux_loss_coef * balance + routing.z_loss_coef * logits.logsumexp(-1).square().mean()
        return mixed, loss, chosen.sum((0, 1))

    def experts(self, x, name):
        """[samples, seq_len, hidden] -> [samples, seq_len, experts, hidden]"""
        w, limit = self.weights, self.sizes.swiglu_limit
        both = torch.einsum("bsh,eih->bsei", x, w[f"{name}.gate_up"])
        if self.sizes.model_type != "gpt_oss":
            gate, up = both.chunk(2, -1)
            return torch.einsum("bsei,ehi->bseh", F.silu(gate) * up, w[f"{name}.down"])
        gate, up = (both + w[f"{name}.gate_up_bias"]).clamp(max=limit).chunk(2, -1)
        active = gate * (self.sizes.swiglu_alpha * gate).sigmoid() * (up.clamp(min=-limit) + 1)
        return torch.einsum("bsei,ehi->bseh", active, w[f"{name}.down"]) + w[f"{name}.down_bias"]


def rotary_frequencies(sizes, pairs):
    """Radians a token for each pair of features, and the factor on the rotated ones."""
    plain, scaling = sizes.rope_theta ** (-np.arange(pairs) / pairs), sizes.rope_scaling
    if scaling is None:
        return torch.from_numpy(plain), 1.0
    slowed, length, context = 1.0, 1.0, scaling.original_max_position_embeddings
    if scaling.rope_type == "llama3":
        slowed = np.interp(context * plain / (2 * math.pi), [scaling.low_freq_factor, scaling.high_freq_factor], [1, 0])
    elif scaling.rope_type == "yarn":
        turns = np.array([scaling.beta_fast, scaling.beta_slow])
        first, last = pairs * np.log(context / (2 * math.pi * turns)) / math.log(sizes.rope_theta)
        first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
        slowed = np.interp(np.arange(pairs), [max(first, 0), min(last, 2 * pairs - 1)], [0, 1])
        above, below = (scaling.mscale, scaling.mscale_all_dim) if scaling.mscale and scaling.mscale_all_dim else (1, 0)
        growth = 0.1 * math.log(scaling.factor)
        length = scaling.attention_factor or (1 + above * growth) / (1 + below * growth)
    return torch.from_numpy(plain * (1 - slowed + slowed / scaling.factor)), length
