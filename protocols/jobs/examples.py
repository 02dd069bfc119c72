"""Saves pictures of a job's first, best and worst episodes, for the figures and the report."""

import cv2
import numpy as np
from torch import Tensor

from protocols.episodes.fold import Fold
from protocols.evaluation.predictions import margins, predictions
from protocols.jobs.build import load_for_eval
from protocols.jobs.job import Job
from protocols.runtime.device import Hardware
from registry.episodes import Episode
from registry.examples import Example, Examples, examples_path, extreme_places, pack, shared_places
from registry.frame import Frame
from registry.labels import resize_labels
from registry.results import Result

SIDE = 224


def save_examples(job: Job, hardware: Hardware) -> None:
    """Predicts those episodes of the job's first list again. The job must have been scored."""
    episodes, result = job.lists[0].episodes, Result.load(job.result_path(job.lists[0]))
    best, worst = extreme_places(result.counts)
    places = {episodes[place]: place for place in (*shared_places(result.counts), *best, *worst)}
    method, examples = load_for_eval(job.model, list(job.stage_checkpoints())).to(hardware.device), {}
    for batch in predictions(method, job.fold, list(places), hardware, job.options.precision):
        for row, (episode, truth) in enumerate(zip(batch.episodes, batch.truths, strict=True)):
            found = margins(batch.prediction.scores[row][None], method.frame, truth.shape)[0] > 0
            maps = batch.prediction.extras.get("activations")
            activations = () if maps is None else _activations(maps[row], method.frame, truth.shape)
            examples[places[episode]] = _example(job.fold, episode, truth, found.cpu().numpy(), activations)
    Examples(episodes=examples).save(examples_path(job.options.out, result.identity))


def _example(
    fold: Fold, episode: Episode, truth: np.ndarray, found: np.ndarray, activations: tuple[str, ...]
) -> Example:
    split, support = fold.protocol.test.split, episode.supports[0]
    images = {"support": split.image(support), "query": split.image(episode.query)}
    masks = {
        "support_mask": split.mask(support, episode.class_id, fold.protocol.supports),
        "truth": truth,
        "found": found,
    }
    return Example(
        **{
            name: pack(cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA))
            for name, pixels in images.items()
        },
        **{name: pack(resize_labels(mask.astype(np.uint8), SIDE, SIDE)) for name, mask in masks.items()},
        activations=activations,
    )


def _activations(maps: Tensor, frame: Frame, shape: tuple[int, ...]) -> tuple[str, ...]:
    spanning = frame.restore(maps[None].float(), (shape[0], shape[1]), (maps.shape[1], maps.shape[2]))[0].cpu().numpy()
    return tuple(pack(cv2.normalize(each, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)) for each in spanning)
