import re
import runpy
import sys

import pytest
import torch

from support import launch

EXAMPLE = launch.ROOT / "examples/finetune_gpt2.py"
MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 4, 5, 16
TEXT = " ".join(f"Rank {n} sends {n * n} gradients to rank {n + 1}." for n in range(12))


def curve_of_one_process(transformers):
    """Plain PyTorch on whole batches, with the library's own loss."""
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"]
    rows = [tokens[at : at + LENGTH + 1] for at in range(0, len(tokens) - LENGTH, LENGTH)]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    optimizer = torch.optim.AdamW(model.parameters())
    generator = torch.Generator().manual_seed(0)
    curve = []
    for step in range(STEPS):
        batch = torch.tensor(rows)[torch.randperm(len(rows), generator=generator)[:BATCH]]
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        curve += loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        optimizer.param_groups[0]["lr"] = 5e-5 * (1 - step / STEPS)
        optimizer.step()
    return curve, model


@pytest.mark.full
def test_two_ranks_follow_the_curve_of_one_process(tmp_path):
    import transformers  # here, since it would add seconds to each collection of the tests

    curve, model = curve_of_one_process(transformers)
    (tmp_path / "text.txt").write_text(TEXT)
    # 3 sequences on one rank and 2 on the other: two passes against one.
    sizes = "--steps", STEPS, "--batch-size", BATCH, "--micro-batch-size", 2, "--length", LENGTH
    command = sys.executable, EXAMPLE, "text.txt", *sizes, "--output", "tuned"
    output = launch.succeed([launch.ROUNDEL, "run", "-np", 2, *command], cwd=tmp_path)
    printed = re.findall(r"loss ([\d.]+), gradient norm ([\d.]+)", output)
    assert [float(number) for pair in printed for number in pair] == pytest.approx(curve, rel=2e-4)
    losses, norms = curve[::2], curve[1::2]
    assert losses[-1] < losses[0] - 0.5
    assert min(norms) > 1  # so that clipping acts

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    probe = torch.arange(100, 120)[None]
    torch.testing.assert_close(tuned(probe).logits, model(probe).logits, rtol=1e-4, atol=1e-2)


def test_a_file_that_it_cannot_use_is_named(tmp_path):
    example, path = runpy.run_path(str(EXAMPLE)), tmp_path / "text.txt"
    with pytest.raises(SystemExit, match=r"cannot read .*text\.txt: No such file"):
        example["read_text"](path)
    for encoding in "utf-16", "utf-16-le", "latin-1":
        path.write_text("Straße" if encoding == "latin-1" else "Street", encoding)
        with pytest.raises(SystemExit, match=r"text\.txt is not UTF-8 text"):
            example["read_text"](path)
    path.write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert example["read_text"](path) == "a\nb"
    options = example["argparse"].Namespace(text=path, batch_size=2, length=3)
    with pytest.raises(SystemExit, match="has 6 tokens, and one step takes 7"):
        example["cut_sequences"]([0] * 6, options)
