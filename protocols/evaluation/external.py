"""Hands episodes to other code, and counts the masks that it returns. Nothing here imports torch."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from protocols.data.images import orientation, write_image
from protocols.data.masks import count_values, decode, spell_value
from protocols.episodes.fold import Fold
from protocols.evaluation.results import SCORING_REVISION, provenance, result_path, save_result
from protocols.options import Options
from protocols.runtime.parallel import parallel_map
from registry import UserError
from registry.episodes import Episode, EpisodeList
from registry.labels import resize_labels
from registry.metrics import Counts, confusion
from registry.results import ModelFacts, Result
from registry.storage import digest, slug


def mask_folder(protocol: str, fold: int, seed: int) -> str:
    """Returns the subfolder that holds the predictions for one episode list."""
    return f"{slug(protocol)}/fold{fold}-seed{seed}"


def mask_names(fold: Fold, episodes: EpisodeList) -> list[str]:
    """Returns the file name of each episode's prediction. It ends in the episode's digest, to prevent mix-ups."""
    folder = mask_folder(fold.protocol.name, fold.number, episodes.seed)
    return [
        f"{folder}/{index:05}-{digest([episodes.data_hash, episode])[:8]}.png"
        for index, episode in enumerate(episodes.episodes)
    ]


def export_episodes(fold: Fold, episodes: EpisodeList, folder: Path) -> Iterator[dict[str, Any]]:
    """Writes the supports' masks, and yields each episode's entry in `episodes.json`. Queries get no mask file.

    A deep or EXIF-rotated image, which other code would read differently, is written as methods see it.
    """
    protocol, split = fold.protocol, fold.protocol.test.split

    def write(support: tuple[str, int]) -> Path:
        name = f"{slug(support[0])}-{digest([episodes.data_hash, support, protocol.supports])[:8]}.png"
        return write_image(folder / "supports" / name, split.mask(*support, protocol.supports)).absolute()

    def image_file(name: str) -> str:
        file = split.files[name][0]
        if orientation(file)[0] > 1 or (split.stretch and split.stretch.inspect(file)[2]):
            copy = folder / "images" / f"{slug(name)}-{digest([episodes.data_hash, name])[:8]}.png"
            file = write_image(copy, split.image(name))
        return str(file.absolute())

    names = list(dict.fromkeys(name for task in episodes.episodes for name in (task.query, *task.supports)))
    images = dict(parallel_map(f"Exporting the images of {fold}", names, image_file))
    supports = list(dict.fromkeys((name, task.class_id) for task in episodes.episodes for name in task.supports))
    masks = dict(parallel_map(f"Exporting {fold}", supports, write))
    for episode, mask in zip(episodes.episodes, mask_names(fold, episodes), strict=True):
        yield {
            "protocol": protocol.name,
            "fold": fold.number,
            "seed": episodes.seed,
            "class_id": episode.class_id,
            "class": split.classes[episode.class_id],
            "query": images[episode.query],
            "supports": [
                {"image": images[name], "mask": str(masks[name, episode.class_id])} for name in episode.supports
            ],
            "prediction": mask,
        }


def check_present(fold: Fold, episodes: EpisodeList, masks: Path) -> None:
    """Raises a `UserError` if the folder lacks the mask of any episode."""
    if missing := [name for name in mask_names(fold, episodes) if not (masks / name).is_file()]:
        raise UserError(
            f"{masks / missing[0]} is missing ({len(missing):,} of {len(episodes.episodes):,} are). Every episode "
            "needs a mask, even an empty one. Use the protocol, --data, --folds, --seeds and --episodes of the export."
        )


def count_masks(fold: Fold, episodes: EpisodeList, masks: Path) -> tuple[list[Counts], float]:
    """Returns the pixel counts of each episode's mask in the folder, and the seconds that counting took."""
    side, start = fold.protocol.rules.score_size, time.perf_counter()

    def count(item: tuple[Episode, str]) -> Counts:
        episode, file = item[0], masks / item[1]
        truth, predicted = fold.protocol.test.split.mask(episode.query, episode.class_id), _read_prediction(file)
        if predicted.shape not in (truth.shape, (side, side)):
            raise UserError(
                f"{file} is {predicted.shape[1]}×{predicted.shape[0]}, but its query is "
                f"{truth.shape[1]}×{truth.shape[0]}. Resize the scores to the query, and then threshold them."
            )
        if side:
            truth, predicted = (resize_labels(mask.view(np.uint8), side, side) for mask in (truth, predicted))
        return Counts(episode.class_id, episode.query, *map(int, confusion(predicted > 0, truth)))

    items = list(zip(episodes.episodes, mask_names(fold, episodes), strict=True))
    return [row for _, row in parallel_map(f"Scoring {fold}", items, count, unit="mask")], time.perf_counter() - start


def save_external_result(
    options: Options, name: str, masks: Path, fold: Fold, episodes: EpisodeList, counts: list[Counts], seconds: float
) -> Result:
    """Returns the result of an external model's masks, and writes it unless the output folder has it already."""
    out, backbone = options.out, options.backbone or "unknown"
    identity = digest([SCORING_REVISION, "outside", name, backbone, fold.test_identity, episodes.hash, counts])
    if not (path := result_path(out, name, fold, episodes, identity)).exists():
        blank: dict[str, Any] = dict.fromkeys(("code", "recipe", "encoder_weights", "weights_hash"), "")
        model = ModelFacts(
            method=name,
            title=name,
            settings={"backbone": backbone},
            stages={},
            changes={},
            origin="outside",
            checkpoint=str(masks),
            train_seed=0,
            **blank,
        )
        save_result(out, identity, model, fold, episodes, provenance("unknown", "unknown", 1, seconds), counts)
    return Result.load(path)


def _read_prediction(file: Path) -> np.ndarray:
    mask = decode(file)
    values = count_values(shown := mask.values()).keys() - {0}
    if len(values) > 1 or (mask.palette is None and not values <= {1, 255}):
        raise UserError(
            f"{file} holds {', '.join(sorted(map(spell_value, values))[:5])}, but a prediction has 0 for the "
            "background and either 1 or 255 for the target. Threshold it, and save it as PNG."
        )
    return shown != 0
