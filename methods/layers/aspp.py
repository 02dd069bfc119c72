"""The atrous spatial pyramid that BAM and its successors decode with."""

from torch import Tensor, nn

from methods.layers.convs import concatenate, conv


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: joins the global mean, a 1×1 convolution and three dilated ones."""

    def __init__(self, width: int) -> None:
        super().__init__()
        shapes = ((1, 1), (1, 1), (3, 6), (3, 12), (3, 18))
        branches = [conv(width, width, kernel, bias=True, dilation=dilation) for kernel, dilation in shapes]
        for branch in branches:
            nn.init.kaiming_normal_(branch.weight)
        self.branches = nn.ModuleList(branches)

    def forward(self, maps: Tensor) -> Tensor:
        whole, *local = self.branches
        context = whole(maps.mean(dim=(2, 3), keepdim=True)).expand(-1, -1, *maps.shape[-2:])
        return concatenate(context, *(branch(maps) for branch in local)).relu()
