"""Train on the digits in a job that may be stopped at any time, and go on where it was.

roundel run -np 2 python examples/resume_digits.py --checkpoints runs/digits
examples/batch/slurm_requeue.sh and lsf_requeue.sh run it under a scheduler.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from train_digits import LEARNING_RATE, accuracy, bundled_digits, make_model

import roundel.torch as hvd


def say(message: str) -> None:
    if hvd.rank() == 0:
        print(message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--checkpoints",
        default="checkpoints",
        metavar="DIR",
        help="the folder to save to and resume from",
    )
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training data")
    args = parser.parse_args()

    hvd.init()
    preemption = hvd.Preemption()
    train_data, test_data = bundled_digits()
    dataset = TensorDataset(*train_data)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, hvd.size(), hvd.rank())
    loader = DataLoader(dataset, batch_size=max(96 // hvd.size(), 1), sampler=sampler)

    torch.manual_seed(0)
    model = make_model(classes=10).to(hvd.device())
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    checkpoint = hvd.Checkpoint(
        args.checkpoints,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        epoch=0,
    )
    if path := checkpoint.restore():
        say(f"resuming in epoch {checkpoint.epoch + 1} from {path}")
    while checkpoint.epoch < args.epochs:
        sampler.set_epoch(checkpoint.epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            outputs = model(images.to(hvd.device()))
            nn.functional.cross_entropy(outputs, labels.to(hvd.device())).backward()
            optimizer.step()
            scheduler.step()
            if preemption.requested():
                say(f"stopping in epoch {checkpoint.epoch + 1}; saved {checkpoint.save()}")
                return
        checkpoint.epoch += 1
        checkpoint.save()
    say(f"test accuracy: {accuracy(model, test_data):.2%} on {hvd.size()} rank(s)")


if __name__ == "__main__":
    main()
