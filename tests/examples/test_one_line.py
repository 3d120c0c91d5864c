"""The examples for prepare(), Objective and DDP, each against plain code in one process."""

import copy
import json
import random
import re
import runpy
import sys
import warnings

import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import roundel.torch as hvd
from roundel import _session
from support import launch
from support.ranks import THREE, TWO, on
from support.training import assert_same_on_all_ranks, in_float64, torch_distributed


def path_of(name):
    return launch.ROOT / f"examples/{name}.py"


def load(name):
    return runpy.run_path(str(path_of(name)))


def assert_alike(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)
    assert_same_on_all_ranks(model.parameters())


@on(THREE)
@in_float64()
def test_the_language_model_matches_one_process_with_more_streams():
    example, steps = load("language_model"), 4
    streams, window = example["STREAMS"] * hvd.size(), example["WINDOW"]
    text = random.Random(0).randbytes(streams * steps * window + 1)
    torch.manual_seed(0)
    model = example["LanguageModel"](8)
    expected = copy.deepcopy(model)
    example["train"](model, text, epochs=2)

    tokens = torch.tensor(list(text))
    inputs, targets = (part.view(streams, steps, window) for part in (tokens[:-1], tokens[1:]))
    optimizer = torch.optim.Adam(expected.parameters(), lr=3e-3)
    for _ in range(2):
        expected.hidden = None
        for step in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(expected(inputs[:, step]), targets[:, step]).backward()
            nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
            optimizer.step()
    assert_alike(model, expected)
    torch.testing.assert_close(model.hidden, expected.hidden[:, hvd.rank() :: hvd.size()])


@on(TWO, THREE)
def test_the_accuracy_is_that_of_one_process():
    example = load("evaluate_digits")
    training, test = example["digits"]()
    torch.manual_seed(0)
    model = example["train"](training, 3)
    for count in 2, 5, len(test):
        images, labels = test[:count]
        accuracy = example["accuracy"](model, TensorDataset(images, labels))
        assert accuracy == int((model(images).argmax(1) == labels).sum()) / count
    assert accuracy > 0.85


@on(TWO)
def test_the_forgotten_sampler_is_warned_of_and_the_fix_halves_the_steps():
    steps_in_an_epoch = load("forgotten_sampler")["steps_in_an_epoch"]
    for is_fixed, ranks_sharing in (False, 1), (True, 2):
        _session.current.warnings_given.clear()
        torch.manual_seed(hvd.rank())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert steps_in_an_epoch(is_fixed) == len(DataLoader(range(1797), 32 * ranks_sharing))
        expected = [] if is_fixed or hvd.rank() else [str(path_of("forgotten_sampler"))]
        assert [one.filename for one in caught] == expected


@on(TWO)
@in_float64()
def test_the_detector_matches_one_process_that_accumulates_the_ranks_batches():
    example = load("detect_objects")
    dataset = torch.utils.data.Subset(example["DrawnBoxes"](), range(8))
    model = example["small_detector"](4)
    torch.manual_seed(0)
    example["train"](model, dataset, epochs=0)
    expected = copy.deepcopy(model)
    example["train"](model, dataset, epochs=1)

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(expected.parameters(), lr=1e-3)
    loader = DataLoader(dataset, 2, shuffle=True, collate_fn=example["collate"])
    for number, batch in enumerate(loader, 1):
        (sum(expected(*batch).values()) / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert_alike(model, expected)


@pytest.fixture
def coco(tmp_path):
    from torchvision.transforms.functional import to_pil_image

    drawn = load("detect_objects")["DrawnBoxes"]()
    index = {"images": [], "annotations": [], "categories": [{"id": 7 * n} for n in (1, 2, 3)]}
    (tmp_path / "images").mkdir()
    for number in range(8):
        image, target = drawn[number]
        to_pil_image(image).save(tmp_path / f"images/{number}.png")
        index["images"].append({"id": 100 + number, "file_name": f"{number}.png"})
        for (x, y, right, bottom), label in zip(
            *(one.tolist() for one in target.values()), strict=True
        ):
            box = {"image_id": 100 + number, "category_id": 7 * label}
            index["annotations"] += [
                {**box, "bbox": [x, y, right - x, bottom - y], "iscrowd": int(number == 7)},
                {**box, "bbox": [x, y, 0, 5]},
            ]
    (tmp_path / "index.json").write_text(json.dumps(index))
    return tmp_path


def test_the_detector_reads_a_coco_folder_and_names_what_is_wrong_with_one(coco):
    example = load("detect_objects")
    dataset, drawn = example["Coco"](coco, None), example["DrawnBoxes"]()
    torch.testing.assert_close([dataset[n] for n in range(7)], [drawn[n] for n in range(7)])
    assert dataset[7][1]["boxes"].shape == (0, 4)
    (coco / "images/3.png").unlink()
    with pytest.raises(ValueError, match=r"lists .*3.png, which is not there"):
        example["Coco"](coco, None)
    (coco / "other.json").write_text("{}")
    with pytest.raises(ValueError, match="has 2 JSON files"):
        example["Coco"](coco, None)
    with pytest.raises(ValueError, match=r"not in COCO's format: KeyError\('categories'\)"):
        example["Coco"](coco, coco / "other.json")
    empty = {"images": [], "annotations": [], "categories": []}
    for message, more in ("no images", {}), ("a box is", {"annotations": [{"bbox": [np.nan] * 4}]}):
        (coco / "other.json").write_text(json.dumps(empty | more))
        with pytest.raises(ValueError, match=message):
            example["Coco"](coco, coco / "other.json")


def test_the_detector_reads_numbers_and_ids_that_are_saved_as_text(coco):
    example = load("detect_objects")
    index, drawn = json.loads((coco / "index.json").read_text()), example["DrawnBoxes"]()

    def read(**parts):
        (coco / "index.json").write_text(json.dumps(index | parts))
        dataset = example["Coco"](coco, None)
        return [dataset[n][1] for n in range(8)]

    expected = [*(drawn[n][1] for n in range(7)), example["target_of"]([], [])]
    for spell in str, float, "{}.0".format:
        for part, entries in index.items():
            respelt = json.loads(json.dumps(entries), parse_int=spell, parse_float=str)
            torch.testing.assert_close(read(**{part: respelt}), expected)
    boxes = index["annotations"]
    words = [one | {"iscrowd": str(bool(one.get("iscrowd")))} for one in boxes]
    torch.testing.assert_close(read(annotations=words), expected)
    for message, parts in {
        "iscrowd is 'some'": {"annotations": [boxes[0] | {"iscrowd": "some"}]},
        "no box to learn from": {"annotations": [boxes[0] | {"iscrowd": "1"}]},
        "have the id 100": {"images": [*index["images"], {"id": "100", "file_name": "1.png"}]},
    }.items():
        with pytest.raises(ValueError, match=message):
            read(**parts)


def test_the_detector_learns_from_a_coco_folder(coco):
    command = sys.executable, path_of("detect_objects"), coco, "--epochs", 3
    output = launch.succeed([launch.ROUNDEL, "run", "-np", 2, *command])
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first


@on(TWO)
def test_every_rank_of_the_detector_holds_the_same_bytes_for_images_of_one_size():
    example = load("detect_objects")
    images = [example["DrawnBoxes"]()[0]] * 8
    with torch.profiler.profile(profile_memory=True) as profile:
        example["train"](example["small_detector"](4), images, epochs=1)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    peaks = hvd.allgather_object(peak)
    assert 1 << 20 < max(peaks) < 1.01 * min(peaks), peaks


@on(THREE)
def test_scipy_finds_the_fit_of_one_process():
    example = load("objective")
    best = example["fit"]()
    times, values = np.hstack([example["load"](number) for number in range(4)])
    expected, _ = curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, times, values)
    np.testing.assert_allclose(best, expected, rtol=1e-4)
    assert_same_on_all_ranks([torch.tensor(best)])


@on(TWO)
@in_float64()
@torch_distributed()
def test_the_ddp_and_fsdp_script_matches_one_process():
    example = load("ddp_digits")
    dataset = TensorDataset(*example["digits"]()[:200])
    expected = example["make_model"]()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for images, labels in DataLoader(dataset, 40, sampler=DistributedSampler(dataset, 1, 0)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(images), labels).backward()
        optimizer.step()
    assert_alike(example["train"](dataset, False, 1), expected)
    shards = example["train"](dataset, True, 1).state_dict()
    weights = {name: shard.full_tensor() for name, shard in shards.items()}
    torch.testing.assert_close(weights, dict(expected.state_dict()), rtol=0, atol=1e-9)


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("language_model", r"epoch 1: [23]\.\d\d bits per byte"),
        ("evaluate_digits", r"test accuracy: (89|9\d)\.\d\d%"),
        ("forgotten_sampler", r"forgotten_sampler.py:\d+: RuntimeWarning: all 2 ranks read"),
        ("forgotten_sampler --fixed", r"^\[0\] an epoch takes 29 steps on 2 rank\(s\)\n$"),
        ("detect_objects", r"epoch 4: loss [01]\.\d"),
        ("objective", r"2\.[45]\d\d exp\(-1\.[23]\d\d t\) \+ 0\.[45]"),
        ("ddp_digits", r"epoch 2: loss 0\.[01]"),
        ("ddp_digits --fsdp", r"epoch 2: loss 0\.[01]"),
        ("lightning_digits", r"validation accuracy: (8[5-9]|9\d)\.\d%"),
        ("fastai_digits", r"\[0\] 4 +0\.\d+ +0\.\d+ +0\.(8[5-9]|9)"),
    ],
)
def test_each_runs_as_its_first_lines_say(command, expected, tmp_path):
    name, *arguments = command.split()
    words = launch.ROUNDEL, "run", "-np", 2, sys.executable, path_of(name), *arguments
    path = launch.path_for_fastai() if "fastai" in name else None
    output = launch.succeed(words, launch.unaided(PYTHONPATH=path), cwd=tmp_path)
    assert re.search(expected, output), output
