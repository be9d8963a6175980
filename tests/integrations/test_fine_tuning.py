"""Packed fine-tuning against `transformers`, which sees each document alone."""

import numpy as np
import pytest
import torch
import transformers
from chats import CLOSE, END, PLAIN, assistant, save_tokenizer, user, word, write_rows
from harness import configure, distance, train
from reference import initial_weights
from test_huggingface import CONFIGS, exported, starting_from

from moe.data import Samples
from nonuniform import InputError

MARKED = PLAIN.replace(
    "{{ m.content }}<|close|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|close|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|close|>{% endif %}",
)


def example(tokenizer, row):
    """Ids and labels, by `transformers` alone. It gets the marks that the run's template lacks."""
    if "messages" in row:
        encoded = tokenizer.apply_chat_template(
            row["messages"], chat_template=MARKED, return_assistant_tokens_mask=True
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"]
    else:
        prompt = tokenizer.encode(row.get("prompt", ""))
        ids = [*prompt, *tokenizer.encode(row.get("completion") or row["text"]), END]
        mask = [at >= len(prompt) for at in range(len(ids))]
    ids = torch.tensor([ids])
    return ids, ids.where(torch.tensor([mask]).bool(), -100)


def test_the_packed_loss_and_gradients_are_those_of_the_separate_documents(fork_server, tmp_path):
    torch.manual_seed(0)
    sizes = CONFIGS["qwen3_moe"]()
    sizes.vocab_size, sizes.eos_token_id = 260, END
    model = transformers.AutoModelForCausalLM.from_config(sizes)
    model.save_pretrained(tmp_path / "model")
    tokenizer = save_tokenizer(tmp_path / "model")
    random = np.random.default_rng(0)
    rows = [{"text": word(random, 30)} for _ in range(5)]
    rows += [{"prompt": word(random, 20), "completion": word(random, 9)} for _ in range(9)]
    rows += [{"messages": [say(word(random, 6)) for say in (user, assistant) * turns]} for turns in (1, 2, 1, 2, 1)]
    options = [starting_from(tmp_path / "model"), f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}"]
    options += ["data.packing=documents", "data.seq_len=80", "router={aux_loss_coef: 0}", "parallel={dp: 1, tp: 3}"]
    options += ["train={steps: 1, lr: 0, betas: [0, 0], grad_clip: 0, micro_batch: 3, dtype: float32}"]
    samples = Samples(configure(tmp_path / "run", *options).tokens, 80, False, 0)
    assert 3 < len(samples) < len(rows) / 2 and (samples.read(range(len(samples))).documents < 0).any()
    options.append(f"train.global_batch={len(samples)}")
    run = train(fork_server, tmp_path / "run", *options)

    examples = [example(tokenizer, row) for row in rows]
    count = sum(int((labels[:, 1:] >= 0).sum()) for _, labels in examples)
    loss = sum(model(ids, labels=labels, num_items_in_batch=count).loss for ids, labels in examples)
    loss.backward()
    assert run.events("step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=0)

    # With a beta of 0, the first moment is the gradient. The gradients get our names as the weights of another run.
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        weight.data = gradients[name]
    model.save_pretrained(tmp_path / "gradients")
    save_tokenizer(tmp_path / "gradients")
    theirs = initial_weights(configure(tmp_path / "other", starting_from(tmp_path / "gradients"), *options[1:]))
    saved = run.checkpoint()
    errors = [distance(saved.units(name, "exp_avg"), theirs[name]) for name in theirs if "router.bias" not in name]
    print(f"the gradients differ by {max(errors):.1e}")
    assert max(errors) <= 1e-5

    assert exported(tmp_path / "run", tmp_path / "export").generation_config.eos_token_id == [END, CLOSE]
    with pytest.raises(InputError, match=r"another run.*data\.packing was documents, not stream"):
        configure(tmp_path / "run", *options, "data.packing=stream")
