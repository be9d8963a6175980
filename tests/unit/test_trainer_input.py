"""What the Hugging Face Trainer refuses, and that no argument of transformers' has been overlooked."""

import dataclasses
import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest
import transformers
from harness import environment
from transformers.trainer_pt_utils import AcceleratorConfig

from moe.integrations.huggingface import Trainer
from moe.integrations.huggingface.trainer.refusals import ARGUMENTS, FINAL_METHODS
from nonuniform.errors import InputError

# Stock's own code acts on these, on every rank, or stock itself ignores or refuses them under DeepSpeed.
LEFT_TO_STOCK = """
    output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
    lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
    optim_target_modules gradient_accumulation_steps max_grad_norm label_smoothing_factor bf16 fp16 tf32
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
    torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha
    torch_empty_cache_steps logging_strategy logging_steps logging_first_step logging_nan_inf_filter log_level
    log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id
    trackio_static_space_id eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only
    eval_do_concat_batches eval_accumulation_steps save_only_model save_strategy save_steps save_total_limit hub_token
    hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision metric_for_best_model greater_is_better
    restore_callback_states_from_checkpoint full_determinism remove_unused_columns label_names length_column_name
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp
    fsdp_config debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
    accelerator_config.gradient_accumulation_kwargs accelerator_config.use_configured_state
"""
SERVED_HERE = """
    deepspeed average_tokens_across_devices log_on_each_node include_num_input_tokens_seen eval_on_start
    include_for_metrics batch_eval_metrics load_best_model_at_end seed data_seed dataloader_drop_last
    dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context
"""
ONLY_FOR_SPEED = "dataloader_persistent_workers accelerator_config.non_blocking"
CONSTRUCTOR = """
    self model args data_collator train_dataset eval_dataset processing_class model_init compute_loss_func
    compute_metrics callbacks optimizers optimizer_cls_and_kwargs preprocess_logits_for_metrics
"""


def arguments():
    """The defaults. Real ones would start a process group in this process."""
    defaults = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
    return SimpleNamespace(**defaults | {"accelerator_config": AcceleratorConfig(), "deepspeed_plugin": object()})


def test_every_argument_is_served_or_refused():
    names = {field.name for field in dataclasses.fields(transformers.TrainingArguments)} - {"accelerator_config"}
    names |= {f"accelerator_config.{field.name}" for field in dataclasses.fields(AcceleratorConfig)}
    assert names == {*ARGUMENTS, *LEFT_TO_STOCK.split(), *SERVED_HERE.split(), *ONLY_FOR_SPEED.split()}
    assert list(inspect.signature(transformers.Trainer.__init__).parameters) == CONSTRUCTOR.split()


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_is_refused_by_name(name):
    args = arguments()
    section, _, key = name.rpartition(".")
    setattr(getattr(args, section) if section else args, key, "other")
    with pytest.raises(InputError, match=f"{name}='other' is not supported"):
        Trainer(args=args)


def test_deepspeed_is_needed():
    with pytest.raises(InputError, match="deepspeed="):
        Trainer()


@pytest.mark.parametrize("name", [*FINAL_METHODS, "evaluation_loop"])
def test_a_subclass_with_its_own_step_is_refused(name):
    other = type("Other", (transformers.Trainer,), {name: lambda self: None})
    for bases in ((other, Trainer), (Trainer, other)):
        with pytest.raises(InputError, match=f"Other overrides {name}"):
            type("Mixed", bases, {})(args=arguments())


def test_the_package_alone_imports_neither_library():
    code = "import sys; from moe.integrations.huggingface import Pretrained; "
    code += "print({'deepspeed', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True, timeout=120) == "set()\n"
