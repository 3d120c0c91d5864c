"""A stock DistributedDataParallel or FSDP script, on Roundel's back end.

roundel run python examples/ddp_digits.py [--fsdp]
mpirun -np 2 python examples/ddp_digits.py --init-method roundel://
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import roundel.torch as hvd  # which registers the back end


def digits() -> TensorDataset:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    return TensorDataset(pixels.to(torch.get_default_dtype()) / 16, labels)


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 50), nn.ReLU(), nn.Linear(50, 10))


def train(dataset: TensorDataset, uses_fsdp: bool, epochs: int) -> nn.Module:
    device = hvd.device()
    layers = make_model().to(device)
    model: nn.Module = layers
    if uses_fsdp:
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        for module in layers[0], layers[2], layers:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sampler = DistributedSampler[int](dataset)
    loader = DataLoader(dataset, batch_size=20, sampler=sampler, drop_last=True)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        distributed.all_reduce(total, distributed.ReduceOp.AVG)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fsdp", action="store_true", help="shard the model with fully_shard")
    parser.add_argument("--init-method", help="pass roundel:// under mpirun, srun or jsrun")
    parser.add_argument("--epochs", type=int, default=3, help="passes over the training data")
    args = parser.parse_args()
    distributed.init_process_group("roundel", args.init_method)
    train(digits(), args.fsdp, args.epochs)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
