"""Fine-tunes DistilGPT-2 on a text file, with AdamW, gradient accumulation and clipping.

    pip install transformers
    roundel run -np 2 python examples/finetune_gpt2.py book.txt --output tuned

Every step takes the same text on any number of ranks, so the loss curve does not depend on that
number, unless --dropout is above 0.
"""

import argparse
import contextlib
import math
import sys
from pathlib import Path
from typing import Any

import torch

import roundel.torch as hvd

try:
    import transformers
except ModuleNotFoundError:
    sys.exit("this example needs Hugging Face's transformers: pip install transformers")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a file of UTF-8 text")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--output", type=Path, help="a folder for the tuned model")
    add("--steps", type=positive, default=100, help="optimizer steps")
    add("--batch-size", type=positive, default=16, help="sequences in a step, over all ranks")
    add("--micro-batch-size", type=positive, default=4, help="sequences in a backward pass")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add(
        "--learning-rate", type=float, default=5e-5, help="the first step's rate, which decays to 0"
    )
    add("--clip", type=float, default=1.0, help="the norm that gradients are clipped to")
    add("--dropout", type=float, default=0.0, help="the dropout probability")
    return parser.parse_args()


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"{path} is not UTF-8 text: {error}")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text: it has NUL bytes, as UTF-16 does")
    return text


def cut_sequences(tokens: list[int], options: argparse.Namespace) -> torch.Tensor:
    """Each has one token more than the model sees, which is the last one's target."""
    needed = options.batch_size * options.length + 1
    if len(tokens) < needed:
        sys.exit(
            f"{options.text} has {len(tokens)} tokens, and one step takes {needed}; "
            "lower --batch-size or --length"
        )
    return torch.tensor(tokens).unfold(0, options.length + 1, options.length)


def summed_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    if not len(tokens):  # the model takes no empty batch
        return 0 * summed_loss(model, tokens.new_zeros(1, 2))
    logits = model(tokens[:, :-1]).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum")


def train(model: Any, sequences: torch.Tensor, options: argparse.Namespace) -> None:
    adamw = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    optimizer: Any = hvd.DistributedOptimizer(adamw, model.named_parameters(), root_rank=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
    same_on_all_ranks = torch.Generator().manual_seed(0)

    model.train()
    for step in range(1, options.steps + 1):
        batch = torch.randperm(len(sequences), generator=same_on_all_ranks)[: options.batch_size]
        share = sequences[batch[hvd.rank() :: hvd.size()]].to(hvd.device())
        # The ranks' shares need not be equal, but all run as many passes as the largest needs.
        passes = math.ceil(options.batch_size / hvd.size() / options.micro_batch_size)
        micro_batches = share.tensor_split(passes)
        optimizer.zero_grad()
        step_loss = torch.zeros((), device=hvd.device())
        for tokens in micro_batches:
            loss = hvd.average_loss(summed_loss(model, tokens), share[:, 1:].numel())
            with contextlib.nullcontext() if tokens is micro_batches[-1] else optimizer.no_sync():
                loss.backward()
            step_loss += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip)
        optimizer.step()
        schedule.step()
        hvd.print(f"step {step}: loss {step_loss:.5f}, gradient norm {norm:.4f}")


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text)
    hvd.init()
    if options.batch_size < hvd.size():
        sys.exit(f"--batch-size is {options.batch_size}, but must be at least the number of ranks")
    if options.output is not None and hvd.rank() == 0:
        try:
            options.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"cannot make the folder {options.output}: {error.strerror}")

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sequences = cut_sequences(tokenizer(text, verbose=False)["input_ids"], options)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.length > model.config.max_position_embeddings:
        sys.exit(f"--length is over the model's {model.config.max_position_embeddings} positions")
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = options.dropout
    torch.manual_seed(hvd.rank())

    train(model.to(hvd.device()), sequences, options)
    if options.output is not None and hvd.rank() == 0:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
