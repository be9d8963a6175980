"""Fine-tunes a real chat model at 2 x 3 CPU ranks through a kill, first dense and then upcycled.

    python scripts/checks/real_weights.py [section.key=value ...]

It fails unless the first loss is that of `transformers` and the export still answers a question. It also prints each
run's memory while loading. It downloads 270 MB, and needs Linux and about 13 GB of memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from loading_probe import LOG
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe.training.config import Config
from moe.training.launch import launch
from moe.training.prepare import prepare
from nonuniform.config.loader import load_config
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.metrics.events import read_events

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, SEQ_LEN = 4, 4, 48
TOLERANCE = 1e-4
QUESTION, ANSWER = "What is the capital of France?", "Paris"
JOB = [
    f"model.pretrained={MODEL}",
    f"data={{seq_len: {SEQ_LEN}, shuffle: false}}",
    f"train={{steps: {STEPS}, global_batch: {BATCH}, micro_batch: 2, lr: 2e-5, dtype: float32}}",
    "parallel={dp: 2, tp: 3, device: cpu}",
    "resilience.straggler_steps=0",  # Ranks that share cores slow each other down.
    "faults=[{step: 2, rank: 1, action: kill, phase: backward}]",
]
RUNS = {"dense": [], "upcycled": ["model.upcycle={num_experts: 2, num_experts_per_tok: 1}", "parallel.spare_experts=0"]}


def chats() -> np.ndarray:
    """The tokens of some sums, in the model's chat template."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    turns = [(f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}.") for a in range(2, 9) for b in range(3, 8)]
    pairs = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    return np.array(tokenizer("".join(tokenizer.apply_chat_template(pairs, tokenize=False)))["input_ids"])


@torch.no_grad()
def their_first_loss(ids: np.ndarray) -> float:
    batch = torch.from_numpy(ids).unfold(0, SEQ_LEN + 1, SEQ_LEN)[:BATCH]
    logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(batch[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).item()


def fine_tune(output: Path, words: list[str]) -> tuple[list[float], list[dict[str, int]]]:
    """Each step's loss, and each rank's memory while it loaded."""
    setup = prepare(load_config(Config, None, [*JOB, f"output={output}", *words]))
    os.environ[LOG] = str(log := output.with_suffix(".jsonl"))
    with ForkServer(["moe.training.trainer", "loading_probe"]) as fork_server:
        outcome = launch(setup, Cluster(), None, fork_server)
    assert outcome.status == "done", outcome.message
    assert [len(ranks) for ranks in list(read_events(output, "layout"))[-1]["tp"]] == [2, 3], "no rank was lost"
    assert not list(read_events(output, "rollback")), "the recovery was not live"
    losses = [event["loss"] for event in read_events(output, "step")]
    return losses, [json.loads(line) for line in log.read_text().splitlines()]


def exported_answer(output: Path) -> tuple[str, str]:
    """The export's class in `transformers`, and its greedy answer."""
    folder = output.with_suffix(".export")
    subprocess.run([sys.executable, "-m", "moe.cli", "export", output, folder], check=True, stdout=subprocess.DEVNULL)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer, chat = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return type(model).__name__, tokenizer.decode(reply, skip_special_tokens=True)


def main() -> int:
    ids, passed = chats(), True
    theirs = their_first_loss(ids)
    for name, words in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            np.save(data := Path(folder, "ids.npy"), ids)
            losses, ranks = fine_tune(Path(folder, name), [f"data.path={data}", *words, *sys.argv[1:]])
            model_class, answer = exported_answer(Path(folder, name))
        error = abs(losses[0] / theirs - 1)
        print(f"{name}: first loss {losses[0]:.6f}, transformers {theirs:.6f}, relative difference {error:.1e}")
        print(f"  losses: {', '.join(f'{loss:.3f}' for loss in losses)}")
        print(f"  {model_class}: {QUESTION} {answer!r}")
        for rank in sorted(ranks, key=lambda rank: -rank["peak"]):
            before, peak, share = (rank[key] / 1e6 for key in ("before", "peak", "share"))
            print(f"  a rank's memory: {before:.0f} MB before loading, {peak:.0f} MB at most, share {share:.0f} MB")
        passed &= error <= TOLERANCE and ANSWER in answer
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
