"""Saves pictures of a job's first, best and worst episodes, for the figures and the report."""

from collections import defaultdict
from collections.abc import Collection

import cv2
import numpy as np
from torch import Tensor

from protocols.episodes.fold import Fold
from protocols.evaluation.predictions import margins, predictions
from protocols.jobs.build import load_job
from protocols.jobs.job import Job
from protocols.runtime.device import Hardware
from registry.episodes import Episode
from registry.examples import Example, Examples, examples_path, extreme_indices, pack, shared_indices
from registry.frame import Frame
from registry.labels import resize_labels
from registry.results import Result

SIDE = 224


def save_examples(job: Job, hardware: Hardware, result: Result | None = None, chosen: Collection[int] = ()) -> None:
    """Predicts the example episodes of the job's first list again, and adds them to those that are saved.

    Args:
        job: It must have been scored.
        hardware: Where to predict.
        result: Its result on that list, if that is already loaded.
        chosen: The indices of episodes to save besides the first, the best and the worst.
    """
    episodes, result = job.lists[0].episodes, result or Result.load(job.result_path(job.lists[0]))
    path = examples_path(job.options.out, result.identity)
    best, worst = extreme_indices(result.counts, absent=result.protocol.absent)
    examples = dict(Examples.load(path).episodes) if path.exists() else {}
    indices = defaultdict(list)  # a list may hold an episode twice
    for index in sorted({*shared_indices(result.counts), *best, *worst, *chosen} - examples.keys()):
        indices[episodes[index]].append(index)
    method = load_job(job).to(hardware.device)
    for batch in predictions(method, job.fold, list(indices), hardware, job.options.precision):
        for row, (episode, truth) in enumerate(zip(batch.episodes, batch.truths, strict=True)):
            predicted = margins(batch.prediction.scores[row][None], method.frame, truth.shape)[0] > 0
            maps = batch.prediction.extras.get("activations")
            activations = () if maps is None else _activations(maps[row], method.frame, truth.shape)
            example = _example(job.fold, episode, truth, predicted.cpu().numpy(), activations)
            examples |= dict.fromkeys(indices[episode], example)
    Examples(episodes=examples, map_names=tuple(method.map_names)).save(path)


def _example(fold: Fold, episode: Episode, truth: np.ndarray, predicted: np.ndarray, maps: tuple[str, ...]) -> Example:
    split, support = fold.protocol.test.split, episode.supports[0]
    support_mask = split.mask(support, episode.class_id, fold.protocol.supports)
    images = {"support": split.image(support), "query": split.image(episode.query)}
    masks = {"support_mask": support_mask, "truth": truth, "found": predicted}
    return Example(
        **{name: pack(cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)) for name, image in images.items()},
        **{name: pack(resize_labels(mask.astype(np.uint8), SIDE, SIDE)) for name, mask in masks.items()},
        activations=maps,
    )


def _activations(maps: Tensor, frame: Frame, shape: tuple[int, ...]) -> tuple[str, ...]:
    unpadded = frame.restore(maps[None].float(), (shape[0], shape[1]), (maps.shape[1], maps.shape[2]))[0].cpu().numpy()
    return tuple(pack(cv2.normalize(channel, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)) for channel in unpadded)
