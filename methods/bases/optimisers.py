"""An optimiser that steps two others, for recipes that train a transformer and convolutions by different rules."""

from torch.optim import Optimizer


class OptimiserPair(Optimizer):
    """Steps two optimisers of disjoint parameters, and holds the state of both, so that one snapshot restores them.

    Args:
        scheduled: Follows the rates that the schedule sets on the pair's first groups.
        constant: Keeps the rates that it was built with.
    """

    def __init__(self, scheduled: Optimizer, constant: Optimizer) -> None:
        groups = [*scheduled.param_groups, *constant.param_groups]
        super().__init__([{"params": group["params"], "lr": group["lr"]} for group in groups], {})
        self.scheduled, self.constant = scheduled, constant

    def step(self) -> None:  # type: ignore[override]
        """Takes one step of each optimiser."""
        for group, ours in zip(self.scheduled.param_groups, self.param_groups, strict=False):
            group["lr"] = ours["lr"]
        for optimiser in (self.scheduled, self.constant):
            optimiser.state = self.state  # `load_state_dict` replaces the dictionary
            optimiser.step()
