"""What the tests and tools/gpu-check share about examples/train_digits.py."""

import torch

import roundel.torch as hvd

BATCH = 100


def check_weights_against_one_process(example, data, tolerance):
    """Every rank trains for an epoch with the example's code, and again alone with PyTorch's.

    `example` has the example's globals. Returns the largest difference between the two.
    """
    images, labels = data
    images = images.double()  # in float32, Adam magnifies rounding until it hides real errors
    torch.manual_seed(hvd.rank())
    model = example["make_model"](10).double()
    example["train"](model, (images, labels), epochs=1, batch_size=BATCH)

    torch.manual_seed(0)
    expected = example["make_model"](10).double().to(hvd.device())
    images, labels, steps = images.to(hvd.device()), labels.to(hvd.device()), len(labels) // BATCH
    optimizer = torch.optim.Adam(expected.parameters(), lr=example["LEARNING_RATE"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for batch in order[: steps * BATCH].split(BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(expected(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()

    ours, alone = (
        torch.nn.utils.parameters_to_vector(one.parameters()).detach().cpu()
        for one in (model, expected)
    )
    torch.testing.assert_close(ours, alone, rtol=0, atol=tolerance)
    assert len(set(hvd.allgather_object(ours.numpy().tobytes()))) == 1, "the ranks' weights differ"
    return (ours - alone).abs().max().item()
