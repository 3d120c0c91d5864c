"""Trains a torchvision detector on images of many sizes, with the same memory on every rank.

    roundel run python examples/detect_objects.py     # on boxes that it draws
    roundel run python examples/detect_objects.py coco/train2017 \\
        --annotations coco/annotations/instances_train2017.json --model fasterrcnn_resnet50_fpn

DataParallel gathers on GPU 0, and cannot split lists of targets. Here each rank has a whole model
and whole batches, and only gradients travel.
"""

import argparse
import json
import math
import random
import resource
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms.functional import to_tensor

import roundel.torch as hvd

Sample = tuple[Tensor, dict[str, Tensor]]

BOX_MODELS = models.list_models(models.detection, exclude=["mask*", "keypoint*"])


def target_of(boxes: list[list[float]], labels: list[int]) -> dict[str, Tensor]:
    corners = torch.tensor(boxes, dtype=torch.get_default_dtype()).view(-1, 4)
    return {"boxes": corners, "labels": torch.tensor(labels, dtype=torch.long)}


class DrawnBoxes(Dataset[Sample]):
    """A box's class is its colour."""

    classes = 4  # with the background

    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> Sample:
        draw = random.Random(index).randint
        height, width = draw(64, 128), draw(64, 128)
        image, boxes, labels = torch.zeros(3, height, width), list[list[float]](), []
        for _ in range(draw(1, 3)):
            left, top, label = draw(0, width - 40), draw(0, height - 40), draw(1, 3)
            right, bottom = left + draw(16, 40), top + draw(16, 40)
            image[label - 1, top:bottom, left:right] = 1
            boxes.append([left, top, right, bottom])
            labels.append(label)
        return image, target_of(boxes, labels)


def id_of(value: object) -> str:
    """Tools save the same id as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


def by_id(entries: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for one in entries:
        if found.setdefault(id_of(one["id"]), one) != one:
            raise ValueError(f"two entries have the id {one['id']}")
    return found


def is_crowd(annotation: dict[str, Any]) -> bool:
    flag = id_of(annotation.get("iscrowd") or 0).lower()
    if flag not in ("0", "1", "false", "true"):
        raise ValueError(f"iscrowd is {flag!r}, and not 0 or 1")
    return flag in ("1", "true")


class Coco(Dataset[Sample]):
    def __init__(self, folder: Path, annotations: Path | None) -> None:
        found = [annotations] if annotations else sorted(folder.glob("**/*.json"))
        if len(found) != 1:
            raise ValueError(f"{folder} has {len(found)} JSON files; name one with --annotations")
        try:
            self._read(json.loads(found[0].read_bytes()), folder)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{found[0]} is not in COCO's format: {error!r}") from None
        missing = next((path for path, _, _ in self._images if not path.is_file()), None)
        if missing:
            raise ValueError(f"{found[0]} lists {missing}, which is not there")
        if not self._images:
            raise ValueError(f"{found[0]} lists no images")
        if not any(boxes for _, boxes, _ in self._images):
            raise ValueError(f"{found[0]} has no box to learn from")

    def _read(self, index: dict[str, Any], folder: Path) -> None:
        label_of = {key: label for label, key in enumerate(by_id(index["categories"]), 1)}
        images: dict[str, tuple[Path, list[list[float]], list[int]]] = {}
        for key, one in by_id(index["images"]).items():
            places = [folder / part / one["file_name"] for part in ("", "images", "data")]
            images[key] = next(filter(Path.is_file, places), places[0]), [], []
        for one in index["annotations"]:
            left, top, width, height = box = [float(number) for number in one["bbox"]]
            if not all(map(math.isfinite, box)):
                raise ValueError(f"a box is {box}")
            if width > 0 and height > 0 and not is_crowd(one):
                _, boxes, labels = images[id_of(one["image_id"])]
                boxes.append([left, top, left + width, top + height])
                labels.append(label_of[id_of(one["category_id"])])
        self._images, self.classes = list(images.values()), len(label_of) + 1

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Sample:
        path, boxes, labels = self._images[index]
        with Image.open(path) as image:
            return to_tensor(image.convert("RGB")), target_of(boxes, labels)


def small_detector(classes: int) -> nn.Module:
    widths = zip((3, 16, 32), (16, 32, 32), strict=True)
    layers = [nn.Sequential(nn.Conv2d(*pair, 3, 2, 1), nn.ReLU()) for pair in widths]
    backbone: Any = nn.Sequential(*layers)
    backbone.out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    detector: nn.Module = models.detection.FCOS(
        backbone, classes, 96, 160, anchor_generator=anchors
    )
    return detector


def collate(samples: list[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    return [image for image, _ in samples], [target for _, target in samples]


def train(model: nn.Module, dataset: Dataset[Sample], epochs: int, workers: int = 0) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = DataLoader(
        dataset, 2, shuffle=True, num_workers=workers, collate_fn=collate, drop_last=True
    )
    model, optimizer, loader = hvd.prepare(model, optimizer, loader)
    for epoch in range(epochs):
        total = 0.0
        for images, targets in loader:
            optimizer.zero_grad()
            loss = torch.stack([*model(images, targets).values()]).sum()
            loss.backward()
            optimizer.step()
            total += loss.item()
        mean = hvd.average_metric(total, len(loader))
        hvd.print(f"epoch {epoch}: loss {mean:.3f}")


def peak_megabytes() -> int:
    if hvd.device().type == "cuda":
        return torch.cuda.max_memory_allocated() >> 20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", nargs="?", type=Path, help="images in COCO's format (default: generated)"
    )
    parser.add_argument(
        "--annotations", type=Path, help="COCO's JSON file (default: the one in the folder)"
    )
    parser.add_argument(
        "--model",
        choices=BOX_MODELS,
        metavar="NAME",
        help="a torchvision detector, such as fasterrcnn_resnet50_fpn (default: a small FCOS)",
    )
    parser.add_argument("--epochs", type=int, default=5, help="passes over the training data")
    parser.add_argument("--workers", type=int, default=0, help="DataLoader workers on each rank")
    args = parser.parse_args()
    try:
        dataset = Coco(args.folder, args.annotations) if args.folder else DrawnBoxes()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.model:
        model = models.get_model(args.model, weights_backbone=None, num_classes=dataset.classes)
    else:
        model = small_detector(dataset.classes)
    train(model, dataset, args.epochs, args.workers)
    peaks = hvd.allgather_object(peak_megabytes())
    hvd.print(f"peak memory of each rank, in MiB: {peaks}")


if __name__ == "__main__":
    main()
