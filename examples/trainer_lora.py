"""A stock Hugging Face Trainer script, which knows nothing of Roundel and resumes by itself.

    pip install transformers accelerate peft
    roundel run -np 2 --max-restarts 3 python examples/trainer_lora.py book.txt --output runs/lora

It tunes DistilGPT-2 with LoRA. examples/batch/slurm_trainer.sh carries it across time limits.
"""

import argparse
import json
from pathlib import Path

import peft
import transformers
from torch import Tensor, tensor


def last_whole_checkpoint(output: Path) -> str | None:
    """A rank may have died during a save. Trainer writes trainer_state.json last."""
    steps = []
    for path in output.glob("checkpoint-*/trainer_state.json"):
        try:
            steps.append(json.loads(path.read_text())["global_step"])
        except ValueError:
            print(f"skipping {path.parent}, which was cut short")
    return str(output / f"checkpoint-{max(steps)}") if steps else None


def sequences_in(path: Path, model: str, length: int) -> list[dict[str, Tensor]]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    rows = [tensor(tokens[end - length : end]) for end in range(length, len(tokens) + 1, length)]
    if len(rows) < 10:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and needs at least {10 * length}")
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file of UTF-8 text")
    parser.add_argument("--output", type=Path, default="runs/lora", help="the checkpoints' folder")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 model on the Hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps in all")
    parser.add_argument("--save-steps", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences on each rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    options = parser.parse_args()

    arguments = transformers.TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        dataloader_drop_last=True,
        learning_rate=1e-3,
        logging_steps=options.save_steps,
        save_steps=options.save_steps,
        save_total_limit=2,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    sequences = sequences_in(options.text, options.model, options.length)
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, **no_dropout)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    held_out = len(sequences) // 10
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora),
        arguments,
        train_dataset=sequences[held_out:],
        eval_dataset=sequences[:held_out],
    )
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(options.output))
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
