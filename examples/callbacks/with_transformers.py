"""A rank is killed while the Transformers Trainer fine-tunes distilgpt2, and no finished step is lost.

Run it with: instep run --nproc-per-node 2 examples/callbacks/with_transformers.py
"""

import os
import signal
import tempfile

import transformers

from instep.transformers import Resilient

NAME = "distilbert/distilgpt2"


class Accident(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if (state.global_step, args.process_index, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)


tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
sums = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(4) for b in range(8)]
arguments = transformers.TrainingArguments(
    tempfile.gettempdir(),
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=2,
    num_train_epochs=1,
    save_strategy="no",
)
resilient = Resilient()
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    arguments,
    train_dataset=sums,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    callbacks=[resilient, Accident()],
)
output = trainer.train(resume_from_checkpoint=resilient.checkpoint(trainer))
if trainer.is_world_process_zero():
    print(f"finished after {output.global_step} steps, with a mean loss of {output.training_loss:.2f}")
