"""A Hugging Face user's script. The same one runs on the stock Trainer and on ours, as its JSON argument says."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers
from deepspeed.accelerator import get_accelerator
from torch.nn.utils.rnn import pad_sequence

from moe.integrations import huggingface
from nonuniform.coordinator.client import Client

VOCABULARY = 13
DEFAULTS = {
    "stock": False,
    "subclass": None,
    "pretrained": None,
    "stream": False,
    "noise": False,
    "resume": None,
    "patience": None,
    "die": None,  # [where, step]: the first worker of rank 0 is killed there.
    "await_rejoin": None,
    "save_alone": False,
}


def samples(count, seed, length=None):
    generator = torch.Generator().manual_seed(seed)
    lengths = [length] * count if length else torch.randint(4, 10, (count,), generator=generator).tolist()
    starts = torch.randint(VOCABULARY - 1, (count,), generator=generator)
    rows = [
        (start + torch.arange(n) ** 2 // 3) % (VOCABULARY - 1) + 1 for start, n in zip(starts, lengths, strict=True)
    ]
    return [{"input_ids": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def collate(rows, noise):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    if noise:
        labels[:, 2:] = labels[:, 2:].masked_fill(torch.rand(labels[:, 2:].shape) < 0.3, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def metrics(prediction):
    labels = prediction.label_ids[:, 1:]
    right = (prediction.predictions[:, :-1] == labels)[labels >= 0]
    found = {"accuracy": right.mean(), "samples": len(labels), "sum": prediction.predictions.sum()}
    return found | ({} if prediction.inputs is None else {"inputs": prediction.inputs.sum()})


class BatchMetrics:
    total = 0

    def __call__(self, prediction, compute_result):
        self.total += prediction.predictions.float().mean().item()
        if compute_result:
            total, self.total = self.total, 0
            return {"total": total}


def trainer_class(options, die):
    base = transformers.Trainer if options.stock else huggingface.Trainer

    class Dying(base):
        def prediction_step(self, *args, **kwargs):
            die("evaluation", self.state.global_step)
            return super().prediction_step(*args, **kwargs)

        def _save(self, *args, **kwargs):
            die("checkpoint" if self.is_in_train else "save_model", self.state.global_step)
            return super()._save(*args, **kwargs)

    class OwnLoss(Dying):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            inputs["input_ids"].add_(1).remainder_(VOCABULARY)
            outputs = model(**inputs)
            weights = torch.arange(1.0, VOCABULARY + 1)
            loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), weights)
            return (loss, outputs) if return_outputs else loss

    class Gathering(Dying):
        def compute_loss(self, *args, **kwargs):
            self.accelerator.gather(torch.ones(1))
            return super().compute_loss(*args, **kwargs)

    class OwnLoader(Dying):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)

    class Failing(Dying):
        def compute_loss(self, *args, **kwargs):
            assert self.state.global_step < 4
            return super().compute_loss(*args, **kwargs)

    return {None: Dying, "loss": OwnLoss, "gather": Gathering, "loader": OwnLoader, "fails": Failing}[options.subclass]


class Recorder(transformers.TrainerCallback):
    """As loggers do, it opens its file on rank 0 alone."""

    def __init__(self, options):
        self.options, self.folder = options, Path(options.folder)

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.file = (self.folder / "logged.jsonl").open("a", buffering=1)

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            self.file.write(json.dumps(logs | {"step": state.global_step}) + "\n")

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.options.await_rejoin:
            while not (self.folder / "newcomer").exists():
                time.sleep(0.02)
            time.sleep(1)


def main(options):
    folder, client = Path(options.folder), Client.current()

    def die(*where):
        if list(where) == options.die and (client.rank, client.incarnation) == (0, 1):
            os.kill(os.getpid(), signal.SIGKILL)

    # Both libraries would refuse 16 bits on a CPU.
    get_accelerator().is_fp16_supported = transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    base = trainer_class(options, die)
    args = transformers.TrainingArguments(folder / "out", deepspeed=options.config, **options.arguments)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        num_local_experts=4,
        initializer_range=0.2,
        attention_dropout=0.2 * options.noise,
        **sizes,
        **options.model,
    )
    config.keys_to_ignore_at_inference = ["past_key_values", "aux_loss", "router_logits"]
    train, test = (samples(count, count, 7 * options.stream) for count in (27, 11))
    stopping = [transformers.EarlyStoppingCallback(options.patience, 100.0)] if options.patience else []
    kind = transformers.MixtralForCausalLM
    model = kind.from_pretrained(options.pretrained) if options.pretrained else kind(config)
    trainer = base(
        model=model,
        args=args,
        data_collator=lambda rows: collate(rows, options.noise),
        train_dataset=Stream(train) if options.stream else train,
        eval_dataset=Stream(test) if options.stream else test,
        compute_metrics=BatchMetrics() if args.batch_eval_metrics else metrics,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[Recorder(options), *stopping],
    )
    if client.incarnation > 1:
        (folder / "newcomer").touch()
    output = trainer.train(resume_from_checkpoint=options.resume)
    predicted = trainer.predict(test)
    if trainer.is_world_process_zero() or not options.save_alone:
        trainer.save_model(folder / "model")
    trainer.save_state()
    trainer.save_metrics("train", output.metrics)
    result = {
        "history": trainer.state.log_history,
        "predictions": predicted.predictions.tolist(),
        "metrics": predicted.metrics,
        "incarnation": client.incarnation,
    }
    (folder / f"result-{client.rank}.json").write_text(json.dumps(result))
    if options.stock:
        torch.save(trainer.model.state_dict(), folder / f"weights-{client.rank}.pt")


if __name__ == "__main__":
    given = SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))
    huggingface.Trainer  # noqa: B018  Stock too needs accelerate to take DeepSpeed on CPUs.
    main(given)
