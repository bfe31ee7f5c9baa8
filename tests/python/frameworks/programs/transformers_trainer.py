"""The Transformers Trainer fine-tunes distilgpt2."""

import transformers
from common import write_outcome

NAME = "distilbert/distilgpt2"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
sums = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(2) for b in range(2)]
arguments = transformers.TrainingArguments(
    "output",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=1,
    num_train_epochs=2,
    logging_steps=1,
    save_strategy="no",
)
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    arguments,
    train_dataset=sums,
    eval_dataset=sums,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.evaluate()
trainer.train()
trainer.evaluate(metric_key_prefix="final")
names = ("eval_loss", "loss", "final_loss")
losses = [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
write_outcome(losses, trainer.model.parameters())
