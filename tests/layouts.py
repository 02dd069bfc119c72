"""Small generated data sets, laid out as their publishers ship them."""

import json

import numpy as np
from PIL import Image
from scipy.io import savemat

from protocols.benchmarks import coco, deepglobe, fss1000, isaid, pascal

COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
SHAPE = 60, 70


def square(label, side=50):
    """Labels with one square, whose corner is at (2, 3)."""
    labels = np.zeros(SHAPE, np.uint8)
    labels[2 : 2 + side, 3 : 3 + side] = label
    return labels


def save(path, array, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(array)
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    image.save(path)
    return path


def photo(path, labels):
    """A noisy picture of the labels, which no other file repeats."""
    random = np.random.RandomState(list(f"{path.parent.name}/{path.name}".encode()))
    colours = np.random.RandomState(7).randint(0, 160, (256, 3))
    return save(path, (colours[labels] + random.randint(0, 96, (*labels.shape, 3))).astype(np.uint8))


def lines(path, names):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{name}\n" for name in names), "utf-8")
    return path


def write_pascal(root, *, aug=False):
    """For each class, two validation images and one training image of VOC's, and two that only SBD labels."""
    voc, names = root / "VOCdevkit/VOC2012", {part: [] for part in ("val", "train", "noval", "other")}
    sbd = root / "benchmark_RELEASE/dataset/cls"
    for label in pascal.CLASSES:
        for number, part in enumerate(("val", "val", "train", "noval", "other")):
            names[part].append(name := f"2008_{label:03}{number}")
            photo(voc / f"JPEGImages/{name}.jpg", labels := square(label))
            if aug:
                save(voc / f"SegmentationClassAug/{name}.png", labels)
            else:
                sbd.mkdir(parents=True, exist_ok=True)
                savemat(sbd / f"{name}.mat", {"GTcls": {"Segmentation": labels, "CategoriesPresent": [label]}})
            if part in ("val", "train"):
                labels[0] = 255
                save(voc / f"SegmentationClass/{name}.png", labels, [pascal.voc_colour(each) for each in range(256)])
    for part in ("train", "val"):
        lines(voc / f"ImageSets/Segmentation/{part}.txt", names[part])
    lines(voc / "ImageSets/Main/train.txt", [*names["train"], *names["noval"], "2011_unlabelled"])
    return root


def instances(images, annotations, categories):
    """A COCO file's content, from file names, (image number, category id, segmentation) and each id's name."""
    return {
        "images": [
            {"id": n, "file_name": name, "height": SHAPE[0], "width": SHAPE[1]} for n, name in enumerate(images)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "segmentation": outline, "iscrowd": 0}
            for number, (image, category, outline) in enumerate(annotations)
        ],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }


SQUARE = [[3.9, 2.9, 52.2, 2.0, 52.7, 51.9, 3.0, 51.5]]
"""`square` as a polygon, once its vertices are truncated."""


def write_coco(root):
    for part in ("train2014", "val2014"):
        names = [f"COCO_{part}_{number:012}.jpg" for number in range(161)]  # the last has no annotation
        for number, name in enumerate(names):
            photo(root / part / name, square(number % 80 + 1))
        shapes = [(number, COCO_IDS[number % 80], SQUARE) for number in range(160)]
        content = instances(names, shapes, dict(zip(COCO_IDS, coco.NAMES, strict=True)))
        lines(root / f"annotations/instances_{part}.json", [json.dumps(content)])
    return root


def write_fss(root):
    for name in (*fss1000.NAMES, "abacus"):
        for number in (1, 2):
            photo(root / f"fewshot_data/{name}/{number}.jpg", square(number))
            save(root / f"fewshot_data/{name}/{number}.png", np.dstack([square(1 if number == 1 else 255)] * 3))
    return root


def write_xray(root):
    folder = root / "Lung Segmentation"
    for name, mask in [
        *((f"CHNCXR_000{n}_0", "{}_mask") for n in range(3)),
        ("MCUCXR_0001_0", "{}"),
        ("CHNCXR_9_1", ""),
    ]:
        photo(folder / f"CXR_png/{name}.png", square(1))
        if mask:
            save(folder / f"masks/{mask.format(name)}.png", square(255))
    return root


def write_deepglobe_scene(root):
    """Of its 3 × 3 tiles, each of the first six has its class in the left half and unknown land in the right."""
    mask = np.zeros((3 * 408, 3 * 408, 3), np.uint8)
    for place, (_, colour) in enumerate(deepglobe.TABLE):
        mask[place // 3 * 408 :, place % 3 * 408 :][:408, :204] = colour
    mask[816:, :408] = mask[816:, 408:816][:19] = deepglobe.TABLE[0][1]  # one colour, and a rarest one of 4.7 %
    for scene in (7, 8):
        save(root / f"train/{scene}_mask.png", np.where(mask, mask - 3, 2).astype(np.uint8))
        save(root / f"train/{scene}_sat.jpg", mask // scene)
    return root


def write_isaid_scenes(root):
    """A validation scene of 300 × 500 with a ship at its right edge, and a training scene that is short of a tile."""
    palette = np.array([(0, 0, 0), *(row[1] for row in isaid.TABLE)], np.uint8)
    wide, short = np.zeros((300, 500), np.uint8), np.zeros((100, 256), np.uint8)
    wide[10:60, 440:], wide[-5:, :5], short[:50, :50] = 1, 9, 14
    for part, name, labels in (("val", "P0003", wide), ("train", "P0005", short)):
        photo(root / f"{part}/images/part1/{name}.png", labels)
        save(root / f"{part}/Semantic_masks/images/{name}_instance_color_RGB.png", palette[labels])
        save(root / f"{part}/Instance_masks/images/{name}_instance_id_RGB.png", palette[labels])
    return root
