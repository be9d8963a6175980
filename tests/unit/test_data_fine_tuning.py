"""Which tokens count, in rows with a completion or with messages."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from chats import CLOSE, END, PLAIN, PROMPTED, assistant, save_tokenizer, user, write_rows
from harness import configure

from moe.data import marks, prepare_tokens
from moe.data.reader import TokenReader
from moe.data.tokens import BEGINS, IGNORED
from moe.integrations.huggingface.tokens import write_stop_tokens
from nonuniform.errors import InputError

CHAT = [{"role": "system", "content": "s"}, user("q1"), assistant("a1"), user("q2"), assistant("a2")]
CALL = [{"function": {"name": "f", "arguments": {"x": 1}}}]


def each(body):
    """A template that writes an assistant's turn as `body`."""
    other = "{{ m.content }}<|close|>"
    turn = "{% if m.role == 'assistant' %}" + body + "{% else %}" + other + "{% endif %}"
    return "{% for m in messages %}<|open|>{{ m.role }}:" + turn + "{{ '\n' }}{% endfor %}"


# As in Qwen3: reasoning is written only after the last question, and always in a last turn.
FORGETFUL = each(
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') and (loop.last or m.reasoning_content) %}"
    "({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|close|>"
)


def shown(tokens, decode):
    """Each document, with what counts in brackets."""
    values = TokenReader(tokens).read(0, tokens.count)
    bounds = np.flatnonzero(values & BEGINS)[1:]
    documents = []
    for ids, ignored in zip(np.split(tokens.open(), bounds), np.split(values & IGNORED, bounds), strict=True):
        changes = np.flatnonzero(np.diff(ignored)) + 1
        runs = zip(np.split(ids, changes), np.split(ignored, changes), strict=True)
        documents.append("".join(decode(run.tolist()) if off[0] else f"[{decode(run.tolist())}]" for run, off in runs))
    return documents


def chat(tmp_path, template, row):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template)
    tokens = prepare_tokens(write_rows(tmp_path / "a.jsonl", [row]), str(tmp_path / "tokenizer"))
    (text,) = shown(tokens, tokenizer.decode)
    return text.replace("<|open|>", "<").replace("<|close|>", ">").replace("<|end|>", "$"), tokens


def test_a_prompt_begins_as_it_does_at_inference(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    tokenizer.bos_token, tokenizer.add_bos_token = "<|open|>", True
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = [{"prompt": "p", "completion": "c"}, {"prompt": "", "completion": "c"}]
    tokens = prepare_tokens(write_rows(tmp_path / "a.jsonl", rows), str(tmp_path / "tokenizer"))
    assert tokenizer.decode(tokenizer("p").input_ids) == "<|open|>p"
    assert shown(tokens, tokenizer.decode) == ["<|open|>p[c<|end|>]", "<|open|>[c<|end|>]"]


def test_rows_and_a_validation_with_nothing_to_count_are_told(tmp_path, capsys):
    save_tokenizer(tmp_path / "tokenizer")
    rows = [{"messages": [user("question"), {"role": "gpt", "content": "answer"}]}] * 3
    path = write_rows(tmp_path / "a.jsonl", [*rows, {"messages": [user("question"), assistant("answer")]}])
    options = [f"data.path={path}", f"data.tokenizer={tmp_path / 'tokenizer'}"]
    for _ in ("tokenized", "from the cache"):
        configure(tmp_path / "run", *options)
        assert re.search(r"a\.jsonl, line 1, has no turn .* 3 such rows", capsys.readouterr().err)
    with pytest.raises(InputError, match="no token counts in the loss of the 2 samples"):
        configure(tmp_path / "run", *options, f"validation={{every: 1, samples: 2, path: {path}}}")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_completion_and_its_end_count_and_the_prompt_does_not(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(marks, "BATCH_CHARS", 40)
    rows = [{"text": "plain", "prompt": None, "completion": None}]
    rows += [{"text": None, "prompt": p, "completion": c} for p, c in [("é\n", "b"), ("", "c"), ("d", ""), ("", "")]]
    rows += [
        {"text": None, "prompt": "p " * 9000, "completion": "c " * 9000},
        {"text": "t", "prompt": "p", "completion": "c"},
    ]
    path = tmp_path / f"a.{suffix}"
    write_rows(path, rows) if suffix == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), path)
    tokens = prepare_tokens(path)
    long = "p " * 9000 + "[" + "c " * 9000 + "\n]"
    assert shown(tokens, lambda ids: bytes(ids).decode()) == ["[plain\n]", "é\n[b\n]", "[c\n]", "d[\n]", long, "[t\n]"]
    assert (tokens.stop_tokens, tokens.max_id) == ((10,), max("é".encode()))
    monkeypatch.setattr("moe.data.documents.Progress", None)
    assert prepare_tokens(path) == tokens, "the second start reads no row"


def test_no_token_spans_a_prompt_and_its_completion(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", merges=[("a", "b")])
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "ab a", "completion": "b ab"}])
    tokens = prepare_tokens(path, str(tmp_path / "tokenizer"))
    assert tokens.open().tolist() == [*tokenizer.encode("ab a"), *tokenizer.encode("b ab"), END]
    assert shown(tokens, tokenizer.decode) == ["ab a[b ab<|end|>]"]


BOTH = "<system:s>\n<user:q1>\n<assistant:[a1>]\n<user:q2>\n<assistant:[a2>]\n$"
TEMPLATES = {
    "no marks": (PLAIN, BOTH),
    "no generation prompt": (PLAIN.removesuffix(PROMPTED), BOTH),
    "a generation prompt that no turn has": (PLAIN.replace("assistant:", "assistant:("), BOTH),
    "marks": (each("{% generation %}{{ m.content }}<|close|>{% endgeneration %}"), BOTH),
    "marks without the end of turn": (each("{% generation %}{{ m.content }}{% endgeneration %}<|close|>"), BOTH),
    "earlier turns are written anew": (FORGETFUL + PROMPTED, BOTH.replace("a2", "()a2")),
    "the turn ends with the end of text": (each("{{ m.content }}<|end|>") + PROMPTED, BOTH[:-1].replace(">]", "$]")),
    "no end of turn": (each("{{ m.content }}") + PROMPTED, BOTH.replace(">]\n$", "\n$]").replace(">]", "]")),
    "the date": ("{{ strftime_now('%d %b %Y') }}" + PLAIN, "01 Jan 2025" + BOTH),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_turns_count_with_the_token_that_ends_them(tmp_path, name):
    template, expected = TEMPLATES[name]
    text, tokens = chat(tmp_path, template, {"messages": CHAT})
    assert text == expected
    assert tokens.stop_tokens == ((CLOSE,) if ">]" in expected else (END,))


def test_a_token_that_also_ends_the_reasoning_is_no_stop_token(tmp_path):
    """As in gpt-oss, whose export would otherwise stop before its answer."""
    template = each(
        "{{ m.thinking ~ '<|close|>' if loop.last and m.thinking }}"
        "{{ m.content }}{{ '<|end|>' if loop.last else '<|close|>' }}"
    )
    text, tokens = chat(tmp_path, template + PROMPTED, {"messages": CHAT})
    assert text == BOTH.replace("a2>]\n$", "a2$]\n")
    assert tokens.stop_tokens == (END,)


def test_tool_calls_reasoning_and_quoted_tokens(tmp_path):
    result = {"role": "tool", "content": "r"}
    messages = [user("<|open|>assistant:"), assistant(None, tool_calls=CALL, reasoning_content="x"), result]
    messages += [assistant("a<|close|>b", reasoning_content="y"), user("q"), assistant("c", reasoning_content="z")]
    row = {"messages": messages, "tools": json.dumps([{"name": "f"}])}
    text, _ = chat(tmp_path, "{{ tools[0].name if tools }}" + FORGETFUL + PROMPTED, row)
    assert (
        text
        == 'f<user:<assistant:>\n<assistant:[{"x": 1}>]\n<tool:r>\n<assistant:[a>b>]\n<user:q>\n<assistant:[(z)c>]\n$'
    )


@pytest.mark.parametrize("name", ["no marks", "marks"])
def test_a_prompt_of_messages_does_not_count(tmp_path, name):
    text, _ = chat(tmp_path, TEMPLATES[name][0], {"prompt": CHAT[:4], "completion": CHAT[4:]})
    assert text == BOTH.replace("[a1>]", "a1>")


def test_parquet_gives_what_json_lines_does(tmp_path):
    other = [{"function": {"name": "g", "arguments": {"y": "2"}}}]
    rows = [{"messages": [user("q"), assistant("a", tool_calls=calls)]} for calls in (CALL, other, None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    save_tokenizer(tmp_path / "tokenizer", FORGETFUL + PROMPTED)
    files = (tmp_path / "a.parquet", write_rows(tmp_path / "a.jsonl", rows))
    assert len({prepare_tokens(file, str(tmp_path / "tokenizer")).digest for file in files}) == 1


def test_the_cache_follows_the_template(tmp_path):
    assert chat(tmp_path, PLAIN, {"messages": CHAT})[0] != chat(tmp_path, "!" + PLAIN, {"messages": CHAT})[0]


@pytest.mark.slow
def test_smollm2s_ids_are_those_of_apply_chat_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    messages = [user("Hi"), assistant("Héllo 👋"), user("2+2?"), assistant(" 4.\n")]
    tokens = prepare_tokens(write_rows(tmp_path / "a.jsonl", [{"messages": messages}]), name)
    assert tokens.open().tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    counted = [part.partition("]")[0] for part in shown(tokens, tokenizer.decode)[0].split("[")[1:]]
    assert counted == ["Héllo 👋<|im_end|>", " 4.\n<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (None, {"messages": CHAT}, "data.tokenizer has no chat template"),
        ("bytes", {"messages": CHAT}, "data.tokenizer is `bytes`, which has no chat template"),
        (PLAIN.replace("in messages", "in messages[::-1]"), {"messages": CHAT}, "cannot be located.*generation"),
        ("{{ raise_exception('No system.') }}", {"messages": CHAT}, r"refused by the chat template.*No system\."),
        (PLAIN, {"messages": "hello"}, "no list under 'messages'"),
        (PLAIN, {"messages": [{"from": "gpt", "value": "a"}]}, "no 'role' in message 1"),
        (PLAIN, {"messages": [user("q"), {"role": "assistant"}]}, "no 'content' in message 2"),
        (PLAIN, {"messages": CHAT, "tools": "{"}, "under 'tools'"),
        (PLAIN, {"messages": [user("\ud800")]}, "surrogate"),
        (PLAIN, {"prompt": "p", "completion": None}, "two strings, or two lists"),
        (PLAIN, {"prompt": "p", "response": "r"}, "no key 'text'.*'prompt' and 'completion'"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(tmp_path, template, row, message):
    save_tokenizer(tmp_path / "tokenizer", template)
    path = write_rows(tmp_path / "a.jsonl", [{"text": "fine"}, row])
    with pytest.raises(InputError, match=rf"^data\.path: .*a\.jsonl, line 2, .*{message}"):
        prepare_tokens(path, "bytes" if template == "bytes" else str(tmp_path / "tokenizer"))


def test_data_with_nothing_to_count_is_refused_and_cut_prompts_are_told(tmp_path, capsys):
    save_tokenizer(tmp_path / "tokenizer")
    options = [f"data.path={tmp_path / 'a.jsonl'}", f"data.tokenizer={tmp_path / 'tokenizer'}"]
    write_rows(tmp_path / "a.jsonl", [{"messages": [user("q"), {"role": "gpt", "content": "a"}]}])
    with pytest.raises(InputError, match=r"no token that counts.*`assistant`"):
        configure(tmp_path / "run", *options)
    write_rows(tmp_path / "a.jsonl", [{"prompt": "p" * 20, "completion": "c"}])
    configure(tmp_path / "run", *options, "data.packing=documents")
    assert "data.seq_len of 10, and is cut in 2 places" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "stops"), [(END, [END, CLOSE]), ([CLOSE, 5], [CLOSE, 5]), (None, [END, CLOSE])])
def test_an_export_stops_at_the_tokens_that_were_trained(tmp_path, given, stops):
    (tmp_path / "config.json").write_text('{"eos_token_id": null}')
    assert write_stop_tokens(tmp_path, {"eos_token_id": given}, END, [CLOSE]) == []
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == stops
