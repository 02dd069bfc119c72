import torch

from methods.bases.decoder import Decoder
from methods.dcpnet import divide
from methods.layers.matching import cosines, unit
from methods.layers.prior import prototypes
from tests.tools import build


def test_the_six_regions_with_a_soft_mask_and_a_tie():
    mask, margin = torch.tensor([1, 0.25, 0, 0]), torch.tensor([1.0, 0, 1, -1])
    regions = divide(mask.view(1, 1, 2, 2), torch.stack([0 * margin, margin]).view(1, 2, 2, 2)).view(6, 4)
    assert regions[:3].tolist() == [[1, 0, 0, 0], [1, 0.25, 0, 0], [0, 0.25, 0, 0]]
    assert regions[3:].tolist() == [[0, 0.75, 1, 1], [0, 0, 1, 0], [0, 0.75, 0, 1]]


def test_an_empty_region_has_no_similarity_and_no_gradient_in_float16():
    maps = torch.ones(1, 4, 2, 2, dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        similarity = cosines(prototypes(maps, torch.zeros(1, 1, 2, 2)), unit(torch.ones(1, 3, 4)))
    similarity.sum().backward()
    assert not similarity.any()
    assert not maps.grad.any()


def test_prior_gain_scales_the_priors_channel_which_is_not_the_last():
    weights = build("dcpnet", prior_gain=100).init_merge[0].weight
    assert weights.abs().amax(dim=(0, 2, 3)).argmax() == 2 * 32


@torch.no_grad()
def test_a_relay_passes_one_channel_through_the_decoder():
    decoder, maps = Decoder(16, 2).eval(), torch.rand(2, 16, 5, 5)
    decoder.relay(3, threshold=0.2, of_mean=0.5)
    decoder.cls[3].weight[:, 4:] = decoder.cls[3].bias[:] = 0
    relayed = 3 * (maps[:, 0] - 0.2 - 0.5 * maps[:, 0].mean(dim=(1, 2), keepdim=True))
    torch.testing.assert_close(decoder(maps), torch.stack([0 * relayed, relayed], dim=1))
