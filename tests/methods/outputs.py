"""What each built-in network and the shared layers compute on fixed inputs, and the files that store it.

After raising a `version` (or `methods.layers.VERSION`), or adding a method, store the new outputs with

    python -m tests.methods.outputs

It writes `stored/<name>-<version>.npz` for each version that has no file. It never overwrites one, and it refuses a
version whose outputs are those of the version before.

Weights and episodes come from NumPy's legacy generator, whose stream is frozen, and not from torch's or timm's
initialisers. Changing how they are made here would invalidate every stored file.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from methods import layers
from methods.layers import cnn, losses, matching, vit
from registry import METHODS
from registry.method import Method, Target
from registry.network import Task
from tests.parity import standins
from tests.tools import OURS, SMALL, episodes_of

FOLDER = Path(__file__).parent / "stored"
SIDE = 96
BASE_CLASSES = 4
TOLERANCE = 5e-4
"""As a share of an output's largest value."""
GRADIENT_TOLERANCE = 2e-2
"""Wider, because rounding can move an activation to the other side of a ReLU."""

NETWORKS = {name: METHODS.get(name) for name in OURS}
NETWORKS |= {part.__name__.lower(): part for name in OURS for part in METHODS.get(name).parts.values()}
NAMES = [*NETWORKS, "layers"]

VARIANTS = {  # settings that reach code which the defaults do not
    "agmtr": [{"transport": False, "agent_init": "random", "gat": False, "target_weight": 3}],
    "apm": [
        {"tem_attention": "self", "tem_feed_forward": "mlp", "dcam_attention": "masked"},
        {"tem_attention": "modulation", "dcam": False, "dcm": False},
    ],
    "asgnet": [{"centre": True, "dropout": 0, "width": 32}],
    "fptrans": [{"byte_weights": True, "target_weight": 3}],
    "pfenet": [{"batch_statistics": False, "scales": (9, 5, 3, 2), "target_weight": 3}],
}


def version_of(name):
    return layers.VERSION if name == "layers" else NETWORKS[name].version


def noise(key, shape, mean=0.0, std=1.0):
    return torch.from_numpy(standins.tensor(key, list(shape), mean, std))


def seed_weights(network, salt=""):
    """Fills each tensor from its name, at a scale that keeps activations near 1 and every branch alive."""
    for key, tensor in network.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if key.endswith("merge.weight"):  # BAM's sums of two maps
            mean, std = 0.7, 0.1
        elif tensor.ndim == 3:  # tokens and position embeddings
            mean, std = 0.0, 0.3
        elif tensor.ndim > 1:  # APM's enhancements multiply and exponentiate features, which would magnify rounding
            gain = 0.4 if key.startswith("enhancements.") else 1.5
            mean, std = 0.0, (gain / tensor[0].numel()) ** 0.5
        elif key.endswith(("weight", "running_var", "scale", "beta")):
            mean, std = 1.0, 0.1
        else:
            mean, std = 0.5 * key.startswith("kshot_rw."), 0.1  # BAM's shot weighting has only two units to keep alive
        tensor.copy_(noise(salt + key, tensor.shape, mean, std))
    return network


def seeded_network(name, shots, **changes):
    cls = NETWORKS[name]
    encoder = {"backbone": "test_vit", "depth": 2} if "depth" in cls.Settings.model_fields else {}
    settings = {"backbone": "test_resnet", "weights": "random", "size": SIDE} | encoder | changes
    if name in ("apm", "protoformer"):  # by default the last grid is one cell here, too little for a stable batch norm
        settings["scales"] = (12, 8, 6, 4)
    if name in ("cyctr", "sccan"):
        settings |= SMALL[name]
    network = seed_weights(cls(cls.Settings.parse(settings), Task(shots, BASE_CLASSES)))
    for encoder in network.encoders():
        encoder.load_pretrained()  # loads nothing, but dino derives its position directions there
    return network


def fixed_images(count):
    """`(2, count, 3, H, W)` images in [0, 1] and their `(2, count, H, W)` uint8 masks of 0, 1 and 255."""
    images, masks = zip(*(standins.episode(SIDE, count - 1, seed) for seed in (1, 2)), strict=True)
    return torch.from_numpy(np.stack(images)).movedim(-1, 2) / 255, torch.from_numpy(np.stack(masks))


def switch_off_dropout(network):
    """Returns the rates that were set. torch's random masks may differ between its versions."""
    rates = []
    for module in network.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d | nn.MultiheadAttention):
            field = "dropout" if isinstance(module, nn.MultiheadAttention) else "p"
            rates.append(getattr(module, field))
            setattr(module, field, 0.0)
    return torch.tensor([0.0, *sorted(rate for rate in rates if rate)])


def predict(method):
    """Returns the prediction for two fixed episodes, and their queries' masks."""
    shots = method.task.shots
    images, masks = fixed_images(shots + 3)
    episodes = episodes_of(method, images[:, 0], images[:, 3:], masks[:, 3:], images[:, 1:3])
    return method.segment(episodes), masks[:, 0].long()


def loss_terms(network):
    if isinstance(network, Method):
        prediction, masks = predict(network)
        return network.losses(prediction, Target(masks, progress=0.25))
    images, masks = (tensor.flatten(0, 1) for tensor in fixed_images(3))
    labels = torch.where(masks == 1, torch.arange(6)[:, None, None] % BASE_CLASSES + 1, masks)
    return network.losses(images, labels)


def evaluation_outputs(network):
    with torch.no_grad():
        if not isinstance(network.eval(), Method):
            return {f"evaluation loss {name}": term for name, term in loss_terms(network).items()}
        return {"scores": functional.adaptive_avg_pool2d(predict(network)[0].scores.float(), 12)}


def training_outputs(network):
    """Returns the loss terms and the norm of each child's gradient, or nothing for a method that does not train."""
    if not any(parameter.requires_grad for parameter in network.parameters()):
        return {}
    outputs = {"dropout": switch_off_dropout(network)}
    terms = loss_terms(network.train())
    sum(terms.values()).backward()
    for name, child in network.named_children():
        if gradients := [parameter.grad for parameter in child.parameters() if parameter.grad is not None]:
            outputs[f"gradient {name}"] = nn.utils.get_total_norm(gradients)
    return outputs | {f"loss {name}": term.detach() for name, term in terms.items()}


def network_outputs(network):
    frame = network.frame
    fields = torch.tensor([frame.size, frame.fit == "pad", frame.align_corners, frame.antialias])
    return {"frame": fields} | evaluation_outputs(network) | training_outputs(network)


@torch.no_grad()
def layer_outputs():
    """Returns what the public classes and functions of `methods.layers.{vit,cnn,losses,matching}` compute."""
    images, masks = (tensor[0] for tensor in fixed_images(2))
    outputs = {}
    for name, size, normalisation in (("test_vit", 70, "weights"), ("deit_tiny_distilled_patch16_224", 48, "imagenet")):
        settings = vit.ViTSettings(backbone=name, size=size, depth=2, normalisation=normalisation)
        encoder = seed_weights(vit.ViT(settings)).eval()
        positions = noise("positions", (1, encoder.model.num_prefix_tokens + encoder.pretrained_grid[0] ** 2, 4))
        outputs[f"ViT {name}"] = encoder(images)[..., :8]
        outputs[f"ViT {name} positions"] = encoder.adapt({"pos_embed": positions})["pos_embed"]
    for name, dilate in (("test_resnet", True), ("test_resnet", False), ("vgg11_bn", True)):
        encoder = seed_weights(cnn.CNN(cnn.CNNSettings(backbone=name), dilate_first_blocks=dilate)).eval()
        second, third = encoder.middle(images[:, :, :41, :41])
        outputs[f"CNN {name} {dilate}"] = torch.cat([maps[:, :4] for maps in (second, third, encoder.high(third))], 1)

    labels, logits, cells = masks.long(), noise("logits", (2, 3, 2, 6, 6)), noise("cells", (2, 36, 8))
    regions = torch.stack(matching.support_cells(masks, 6), dim=1)
    closeness, similarity = losses.boundary_closeness(labels), matching.cosines(cells[:, :5], matching.unit(cells))
    return outputs | {
        "to_rows": cnn.to_rows(logits[0]),
        "to_maps": cnn.to_maps(logits[0]),
        "boundary_closeness": closeness[:, ::8, ::8],
        "class_weights": losses.class_weights(labels, 3.0)[:, ::8, ::8],
        "weighted_cross_entropy": losses.weighted_cross_entropy(logits, labels, 1 + closeness),
        "cross_entropy": losses.cross_entropy(logits[:, 0], labels, 3.0),
        "dice": losses.dice(logits[:, 0, :1].sigmoid(), labels),
        "resize": matching.resize(logits[:, 0], (7, 9)),
        "to_grid": matching.to_grid(masks, 13),
        "support_cells": regions,
        "masked_mean": matching.masked_mean(cells, regions),
        "unit": matching.unit(cells),
        "cosines": similarity,
        "two_class_logits": matching.two_class_logits(similarity, 2),
    }


def compute(name):
    """Returns the named float32 arrays that are stored for a network, or for the `layers`."""
    if name == "layers":
        outputs = layer_outputs()
    else:
        cases = {"1 shot": (1, {}), "3 shots": (3, {})} if name in OURS else {"images": (1, {})}
        cases |= {f"variant {number}": (1, changes) for number, changes in enumerate(VARIANTS.get(name, []))}
        outputs = {
            f"{case}: {key}": value
            for case, (shots, changes) in cases.items()
            for key, value in network_outputs(seeded_network(name, shots, **changes)).items()
        }
    return {key: value.float().numpy() for key, value in outputs.items()}


def moved(before, now):
    """Returns the keys of `before` whose values `now` lacks, or changes by more than rounding."""

    def same(key):
        old, new = np.asarray(before[key]), np.asarray(now[key])
        tolerance = GRADIENT_TOLERANCE if "gradient" in key else TOLERANCE
        return old.shape == new.shape and np.abs(new - old).max() <= tolerance * np.abs(old).max()

    return [key for key in before if key not in now or not same(key)]


def path_of(name, version, folder=FOLDER):
    return folder / f"{name}-{version}.npz"


def load(name, version, folder=FOLDER):
    with np.load(path_of(name, version, folder)) as file:
        return dict(file)


def check_is_new(name, version, outputs, folder=FOLDER):
    """Raises `ValueError` unless the version is the first, or follows a stored one and differs from it."""
    if version == 1:
        return
    if not path_of(name, version - 1, folder).exists():
        raise ValueError(f"{name} has version {version}, but versions count up from 1 without gaps.")
    if not moved(load(name, version - 1, folder), outputs):
        raise ValueError(
            f"{name} gives the outputs of version {version - 1}. Keep that version, so that users keep their results."
        )


def store(name, version, outputs, folder=FOLDER):
    check_is_new(name, version, outputs, folder)
    with path_of(name, version, folder).open("xb") as file:
        np.savez_compressed(file, **outputs)


if __name__ == "__main__":
    for name in NAMES:
        if not (path := path_of(name, version_of(name))).exists():
            try:
                store(name, version_of(name), compute(name))
            except ValueError as error:
                sys.exit(str(error))
            print(f"Wrote {path}")
