"""DCPNet (Lang et al., "Beyond the Prototype: Divide-and-conquer Proxies for Few-shot Segmentation", IJCAI 2022)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from methods.bases.decoder import Decoder, DecoderSettings, ResidualHead, decoder_names, quick_recipe
from methods.bases.pfenet import WIDTH, PFENetBase
from methods.bases.recipes import changed, pfenet_recipes
from methods.layers.cnn import import_backbone, to_maps
from methods.layers.convs import PriorMerge, concatenate, conv_relu, favour_prior
from methods.layers.losses import cross_entropy
from methods.layers.matching import cosines, unit
from methods.layers.plain_start import wire
from methods.layers.pretrained import renamed
from methods.layers.prior import prior_mask, prototypes
from registry import METHODS
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    **decoder_names("{}", "decoder"),
    **decoder_names("{}_bg", "decoder_bg"),
    **decoder_names("{}_simple", "coarse_head"),
}


def divide(mask: Tensor, coarse: Tensor) -> Tensor:
    """Divides a support by where a coarse prediction agrees with its mask.

    Args:
        mask: `(N, 1, h, w)`, soft.
        coarse: `(N, 2, h, w)` logits.

    Returns:
        `(N, 6, h, w)` soft masks, in the order that they are read: the target that was found, the whole target,
        the target that was missed; the whole background, the false alarms, and the rest of the background.
    """
    found, background = coarse[:, 1:] > coarse[:, :1], 1 - mask
    return torch.cat([mask * found, mask, mask * ~found, background, background * found, background * ~found], dim=1)


@METHODS.register("dcpnet")
class DCPNet(PFENetBase):
    """DCPNet (Lang et al., IJCAI 2022): prototypes of what a coarse head gets right and wrong in the support."""

    title = "DCPNet"
    version = 1
    Settings = DecoderSettings

    def __init__(self, settings: DecoderSettings, task: Task) -> None:
        width = settings.width
        super().__init__(settings, task, fixed_statistics=True, width=width)
        self.coarse_head = ResidualHead(self.encoder.widths[2], width, 2)
        self.init_merge = PriorMerge(2 * width + 4, width, channel=2 * width)
        self.init_merge_bg = conv_relu(2 * width + 3, width)
        self.decoder, self.decoder_bg = Decoder(width, 1), Decoder(width, 1)
        favour_prior(self, settings.prior_gain)
        if settings.plain_start:  # the margin is 3·(prior − 0.5 + 10·(cosine to the target − cosine to the background))
            self.down_supp.load_state_dict(self.down_query.state_dict())
            wire(self.init_merge[0], 0, {2 * width: 1, 2 * width + 2: 10})
            wire(self.init_merge_bg[0], 0, {2 * width: 10})
            self.decoder.relay(3, threshold=5.5)
            self.decoder_bg.relay(3, threshold=5)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper = pfenet_recipes(benchmark)["paper"]
        if benchmark == "pascal":
            paper = changed(paper, {}, batch=16, lr=0.1)
        return {"paper": paper, "quick": quick_recipe(steps=120, target_weight=3.0)}

    def summarise(self, narrow: Tensor, mask: Tensor, labels: Tensor, third: Tensor) -> Features:
        coarse = self.coarse_head(self.encoder.high(third))
        kept = {"proxies": prototypes(narrow, divide(mask, coarse))}
        return kept | ({"coarse": coarse, "mask": labels} if self.training else {})

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        narrow, proxies = to_maps(query["narrow"]), supports["proxies"].mean(dim=1)
        similarity = cosines(proxies, unit(query["narrow"].flatten(1, 2))).unflatten(2, narrow.shape[2:])
        prior = prior_mask(query["high"], supports["high"], self.inner_products).mean(dim=1, keepdim=True)
        foreground = self.decoder(self.init_merge(concatenate(narrow, proxies[:, 1], prior, similarity[:, :3])))
        background = self.decoder_bg(self.init_merge_bg(concatenate(narrow, proxies[:, 3], similarity[:, 3:])))
        extras = {"prior": prior}
        if self.training:
            coarse = torch.cat([self.coarse_head(to_maps(query["high"]))[:, None], supports["coarse"]], dim=1)
            extras |= {"coarse_logits": coarse, "support_masks": supports["mask"]}
        return Prediction(torch.cat([background, foreground], dim=1), extras)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        weight = self.settings.target_weight
        supports = (prediction.extras["support_masks"] == 1).long()  # their ignored pixels count as background
        pairs = zip(prediction.extras["coarse_logits"].unbind(1), [target.masks, *supports.unbind(1)], strict=True)
        return {
            "main": cross_entropy(prediction.scores, target.masks, weight),
            "auxiliary": torch.stack([cross_entropy(logits, masks, weight) for logits, masks in pairs]).mean(),
        }

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_backbone(renamed(state, RELEASED_NAMES))
        return Imported(state, {"backbone": backbone, "width": WIDTH})
