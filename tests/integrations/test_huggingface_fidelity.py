"""Nothing of a Hugging Face folder changes silently: its tokenizer, stop tokens, tensors, or the keys set beside it."""

import json
import shutil

import pytest
import torch
import transformers
from harness import command, configure, environment, train, unpack_release, words
from safetensors.torch import load_file, save_file
from test_huggingface import PLAIN, SIZES, exported, loss_of, pretrain, starting_from
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from moe.cli import main
from moe.data import Samples, prepare_tokens
from nonuniform import InputError

END = "<|endoftext|>"
# GPT-2 joins digits and splits punctuation from words, where Qwen does the opposite. Only Qwen composes accents.
DOCUMENTS = [f"In {2000 + n},the cafe\u0301 sold {n * n} cups.\n\nI'LL have 100" for n in range(40)]
ALONE = ["parallel={dp: 1, tp: 1, device: cpu}", "train.steps=1", *PLAIN]
SCRATCH = "model={hidden_size: 16, num_attention_heads: 2, moe_intermediate_size: 8}"


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    return path


def write_tokenizer(folder, **configs):
    """A tokenizer.json with GPT-2's rules, and these JSON files beside it."""
    built = Tokenizer(models.BPE())
    built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<|im_end|>", END], initial_alphabet=alphabet, show_progress=False
    )
    built.train_from_iterator(DOCUMENTS, trainer)
    folder.mkdir(exist_ok=True)
    built.save(str(folder / "tokenizer.json"))
    for name, values in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return built


def chat_model(folder):
    """Its tokenizer_config.json names a class whose rules are not those of its tokenizer.json."""
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 304, "eos_token_id": 0, "num_experts": 4, "moe_intermediate_size": 8}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    model.generation_config = transformers.GenerationConfig(eos_token_id=[0, 1], do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    described = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "chat_template": "{{ messages }}"}
    return write_tokenizer(folder, tokenizer_config=described)


def auto_ids(folder):
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    each = [[*loaded.encode(text, add_special_tokens=False), loaded.eos_token_id] for text in DOCUMENTS]
    return [token for ids in each for token in ids][:-1]


def refuse_to_launch(*_):
    raise InputError("launched")


def starts_with(tokens, expected):
    return tokens.open()[: len(expected)].tolist() == expected


def test_a_chat_model_keeps_its_tokenizer_and_stop_tokens(fork_server, tmp_path, corpus):
    built = chat_model(source := tmp_path / "model")
    expected = auto_ids(source)
    assert expected != built.encode("<|im_end|>".join(DOCUMENTS)).ids
    inputs = [starting_from(source), f"data.path={corpus}", *ALONE]
    assert starts_with(train(fork_server, tmp_path / "run", *inputs).setup.tokens, expected)
    assert configure(tmp_path / "other", *inputs, "data.tokenizer=bytes").tokens.vocab_size == 256

    generation = json.loads((source / "generation_config.json").read_text())
    shutil.rmtree(source)
    for named in ([], [f"data.tokenizer={source}"]):
        assert starts_with(configure(tmp_path / "run", *inputs, *named).tokens, expected)
    assert train(fork_server, tmp_path / "run", *inputs, "train.steps=2").events("resume")
    out = tmp_path / "export"
    assert exported(tmp_path / "run", out).generation_config.eos_token_id == [0, 1]
    assert json.loads((out / "generation_config.json").read_text()) == generation
    assert auto_ids(out) == expected
    loaded = transformers.AutoTokenizer.from_pretrained(out)
    assert (type(loaded).__name__, loaded.chat_template) == ("Qwen2Tokenizer", "{{ messages }}")


@pytest.mark.parametrize(
    ("family", "configs"),
    [
        ("qwen3_moe", {"config": {"model_type": "gpt2"}, "tokenizer_config": {"model_max_length": 8}}),
        ("qwen3_moe", {}),
        pytest.param("olmoe", {}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"config": {"model_type": "qwen2"}}, marks=pytest.mark.slow),
    ],
)
def test_another_familys_tokenizer_is_exported_with_its_ids(fork_server, tmp_path, corpus, family, configs, capsys):
    built = write_tokenizer(source := tmp_path / "source", **configs)
    expected = auto_ids(source) if configs else built.encode(END.join(DOCUMENTS)).ids
    inputs = [SCRATCH, f"model.model_type={family}", f"data.path={corpus}", f"data.tokenizer={source}", *ALONE]
    assert starts_with(train(fork_server, tmp_path / "run", *inputs).setup.tokens, expected)
    model = exported(tmp_path / "run", tmp_path / "export")
    assert "warning" not in capsys.readouterr().err
    assert auto_ids(tmp_path / "export") == expected
    assert model.config.eos_token_id == model.generation_config.eos_token_id == built.token_to_id(END)


def test_a_folder_means_what_it_does_to_transformers(tmp_path, corpus):
    added = {"300": {"content": "cups", "special": False}}
    built = write_tokenizer(tmp_path, tokenizer_config={"eos_token": END, "added_tokens_decoder": added})
    assert 300 in auto_ids(tmp_path)
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        assert starts_with(prepare_tokens(corpus, str(name)), auto_ids(tmp_path))
    assert starts_with(prepare_tokens(corpus, f"raw:{tmp_path}"), built.encode(END.join(DOCUMENTS)).ids)

    (old := tmp_path / "old").mkdir()
    (old / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        prepare_tokens(corpus, str(old))
    built.model.save(str(old))
    assert starts_with(prepare_tokens(corpus, str(old)), auto_ids(old))
    (old / "vocab.json").write_text("{")
    with pytest.raises(InputError, match=r"^data\.tokenizer: transformers cannot load"):
        prepare_tokens(corpus, str(old))


def test_a_folder_that_transformers_cannot_load_is_read_raw_with_a_warning(tmp_path, corpus, capsys):
    built = write_tokenizer(tmp_path, tokenizer_config={"auto_map": {"AutoTokenizer": ["own.Own", None]}})
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert starts_with(prepare_tokens(corpus, str(tmp_path)), built.encode(END.join(DOCUMENTS)).ids)
    assert "its tokenizer.json alone" in capsys.readouterr().err


def test_a_pretrained_model_without_a_tokenizer_says_that_it_gets_bytes(tmp_path, monkeypatch, capsys):
    chat_model(source := tmp_path / "model")
    (source / "tokenizer.json").unlink()
    monkeypatch.setattr("moe.cli.train.launch", refuse_to_launch)
    for named in ([], ["data.tokenizer=bytes"]):
        assert main(["train", *words(tmp_path / "run", starting_from(source), *named)]) == 2
        assert ("has no tokenizer" in capsys.readouterr().err) == (not named)


def test_a_model_of_bytes_and_dense_layers_exports_and_stops_at_a_newline(fork_server, tmp_path, corpus):
    inputs = [SCRATCH, "model.mlp_only_layers=[0, 1]", f"data.path={corpus}", *ALONE]
    train(fork_server, tmp_path / "run", *inputs)
    model = exported(tmp_path / "run", tmp_path / "export")
    assert model.generation_config.eos_token_id == ord("\n")
    run = train(fork_server, tmp_path / "run", *inputs, "train.steps=2")
    batch = torch.from_numpy(Samples(run.setup.tokens, 10, shuffle=False, seed=0).batch(range(7, 14)))
    assert run.events("step")[1]["loss"] == pytest.approx(loss_of(model, batch).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (["model.shared_expert_intermediate_size=4"], "model.shared_expert_intermediate_size"),
        (["model.model_type=mixtral", "model.mlp_only_layers=[0, 1]"], "model.mlp_only_layers"),
        (["model.clip_qkv=8"], "model.clip_qkv"),
    ],
)
def test_a_model_that_will_not_export_says_so_before_it_trains(tmp_path, monkeypatch, capsys, keys, named):
    monkeypatch.setattr("moe.cli.train.launch", refuse_to_launch)
    assert main(["train", *words(tmp_path, *keys)]) == 2
    assert f"warning: the run has {named}" in capsys.readouterr().err.partition("launched")[0]


QUERY, HEAD, TABLE = "model.layers.0.self_attn.q_proj.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {QUERY: w[QUERY].to(torch.float8_e4m3fn), f"{QUERY}_scale": torch.ones(1)}, "q_proj.weight_scale"),
        (lambda w: {QUERY: w[QUERY].to(torch.float8_e4m3fn)}, "q_proj.weight is quantised, as F8_E4M3"),
        (lambda w: {QUERY: w[QUERY].to(torch.int8)}, "q_proj.weight is quantised, as I8"),
        (lambda w: {QUERY.replace("weight", "bias"): torch.ones(48)}, "q_proj.bias"),
        (lambda w: {QUERY.replace("0", "2"): w[QUERY].clone()}, "layers.2.self_attn"),
        (lambda w: {HEAD: w[TABLE] + 1}, "lm_head.weight differs"),
        (lambda w: {HEAD: w[TABLE].clone()}, None),
        (lambda w: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}, None),
    ],
)
def test_every_stored_tensor_is_used_or_refused(tmp_path, change, message):
    pretrain(tmp_path, "qwen3_moe")
    weights = load_file(tmp_path / "model.safetensors")
    save_file(weights | change(weights), tmp_path / "model.safetensors")
    assert main(["plan", starting_from(tmp_path)]) == (2 if message else 0)
    if message:
        with pytest.raises(InputError, match=f"model.pretrained: .*{message}"):
            configure(tmp_path / "run", starting_from(tmp_path))


def test_keys_beside_a_pretrained_model_are_applied_and_exported(fork_server, tmp_path, corpus):
    chat_model(source := tmp_path / "model")
    changes = {"rms_norm_eps": 0.01, "num_experts_per_tok": 3, "norm_topk_prob": True}
    keys = [f"model.{key}={value}" for key, value in (changes | {"rope_theta": 7, "hidden_size": 32}).items()]
    inputs = [starting_from(source), *keys, f"data.path={corpus}", *ALONE, "train.lr=0"]
    run = train(fork_server, tmp_path / "run", *inputs)
    batch = torch.from_numpy(Samples(run.setup.tokens, 10, shuffle=False, seed=0).batch(range(7)))
    rope = {"rope_type": "default", "rope_theta": 7.0}
    changed = transformers.AutoModelForCausalLM.from_pretrained(source, rope_parameters=rope, **changes)
    assert run.events("step")[0]["loss"] == pytest.approx(loss_of(changed, batch).item(), rel=1e-5)
    assert exported(tmp_path / "run", tmp_path / "export")(batch).logits.equal(changed(batch).logits)
    assert main(["train", str(tmp_path / "run/config.yaml")]) == 0

    for key in ("hidden_size=64", "model_type=olmoe", "tie_word_embeddings=true", "num_key_value_heads=null"):
        with pytest.raises(InputError, match=rf"do not fit the config: model\.{key.partition('=')[0]} is"):
            configure(tmp_path / "other", starting_from(source), f"model.{key}")
    with pytest.raises(InputError, match=r"cannot exceed model.num_experts \(4\)"):
        configure(tmp_path / "other", starting_from(source), "model.num_experts_per_tok=9")


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.slow
def test_a_released_run_keeps_its_tokenizer_and_sizes(fork_server, tmp_path, corpus, named, capsys):
    unpack_release("76f2ea6", tmp_path)
    built = chat_model(source := tmp_path / "model")
    inputs = [f"model.pretrained={source}", f"data.path={corpus}", *ALONE, *[f"data.tokenizer={source}"] * named]
    folder, release = tmp_path / "run", environment(PYTHONPATH=str(tmp_path))
    written = command("train", *words(folder, *inputs), cwd=tmp_path, env=release)
    assert written.returncode == 0, written.stderr

    expected = built.encode("<|im_end|>".join(DOCUMENTS)).ids if named else list("\n".join(DOCUMENTS).encode())
    assert exported(folder, tmp_path / "export").generation_config.eos_token_id == [0, 1]
    assert not named or auto_ids(tmp_path / "export") == expected
    for steps in (2, 3):
        run = train(fork_server, folder, *inputs, f"train.steps={steps}")
        assert run.events("resume")[-1]["step"] == steps - 1 and starts_with(run.setup.tokens, expected)
        assert "in place of model.head_dim" in capsys.readouterr().err
