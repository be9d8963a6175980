"""A small chat tokenizer, and fine-tuning rows."""

import json

import tokenizers
import transformers

END, OPEN, CLOSE = 256, 257, 258
PROMPTED = "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>{{ '\n' }}{% endfor %}" + PROMPTED


def save_tokenizer(folder, template=PLAIN, merges=()):
    """One token for each byte, then `END`, `OPEN` and `CLOSE`, then any `merges`."""
    names = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|end|>", "<|open|>", "<|close|>"]
    names += ["".join(pair) for pair in merges]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(names[END : CLOSE + 1])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def word(random, most):
    return "".join(random.choice(list("abcdefgh"), random.integers(1, most + 1)))
