"""The tables of what methods cost: parameters, work, time and memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from registry.profiles import Profile
from registry.results import Result
from registry.storage import digest
from reports.output import unique_names
from reports.tabular.estimates import Estimate
from reports.tabular.rows import backbone_name, shown_changes
from reports.tabular.table import Column, Line, Table

COSTS: dict[str, tuple[Column, Callable[[Profile], float]]] = {
    "total": (Column("", "Params (M)", -1), lambda profile: profile.total.parameters / 1e6),
    "parameters": (Column("", "Learnable (M)", -1), lambda profile: profile.total.learnable / 1e6),
    "macs": (Column("", "GMACs", -1), lambda profile: profile.total.macs / 1e9),
    "flops": (Column("", "GFLOPs", -1), lambda profile: profile.total.flops / 1e9),
    "latency": (Column("", "Median (ms)", -1, ".1f"), lambda profile: profile.latency_ms),
    "p95": (Column("", "95th (ms)", -1, ".1f"), lambda profile: profile.latency_p95_ms),
    "inspect": (Column("", "SLIC (ms)", 0, ".1f"), lambda profile: profile.inspect_ms),
    "fps": (Column("", "FPS"), lambda profile: profile.fps),
    "cached": (Column("", "Cached FPS", 1, ".1f"), lambda profile: profile.cached_fps),
    "memory": (Column("", "Peak (MiB)", -1, ".0f"), lambda profile: profile.peak_bytes / 2**20),
}


def latest_profiles(profiles: Iterable[Profile]) -> list[Profile]:
    """Returns the profiles, but only the newest of any that a table would label alike, as after an edit."""
    latest = {}
    for profile in sorted(profiles, key=lambda profile: profile.created):
        latest[profile.device, profile.precision, profile.method, _labels(profile)] = profile
    return list(latest.values())


def is_profile_of(profile: Profile, result: Result) -> bool:
    """Returns whether the profile measured what the result scored. Its weights are random, which costs the same."""
    model, facts = result.model, result.protocol
    return (
        (profile.method, profile.code, profile.shots) == (model.method, model.code, facts.shots)
        and (profile.precision, "dense") == (result.provenance.precision, facts.supports)
        and profile.settings | {"weights": ""} == model.settings | {"weights": ""}
    )


def cost_tables(profiles: Iterable[Profile]) -> list[Table]:
    """Returns a table for each device and precision, as times from different ones cannot be compared."""
    groups = defaultdict(list)
    for profile in latest_profiles(profiles):
        groups[digest([profile.device, profile.precision])].append(profile)
    newest = {key: max(profile.created for profile in group) for key, group in groups.items()}
    names = unique_names(dict.fromkeys(groups, "costs"), newest)
    return [_cost_table(names[key], key, group) for key, group in groups.items()]


def component_table(profile: Profile) -> Table:
    """Returns a table of the parameters and the work of each part of a method."""
    lines = [
        Line((name,), list(map(Estimate, (cost.parameters, cost.learnable, cost.macs / 1e9, cost.flops / 1e9))))
        for name, cost in [*profile.components.items(), ("total", profile.total)]
    ]
    counts = [Column("", title, 0, ",.0f") for title in ("Parameters", "Learnable")]
    columns = [*counts, *(Column("", title, 0, ".3f") for title in ("GMACs", "GFLOPs"))]
    backbone, method, size, shots = _labels(profile)
    caption = f"{method} on {backbone}, {size} pixels, {shots}-shot."
    return Table(f"components-{profile.identity[:8]}", caption, profile.identity, ("Component",), columns, lines)


def _cost_table(name: str, key: str, profiles: Sequence[Profile]) -> Table:
    lines = []
    for profile in sorted(profiles, key=_labels):
        notes = [f"Unlabelled images in an episode: {profile.unlabelled}."] if profile.unlabelled else []
        lines.append(Line(_labels(profile), [Estimate(cost(profile)) for _, cost in COSTS.values()], notes))
    caption = f"The cost of one uncached episode on {profiles[0].device}, in {profiles[0].precision}."
    if any(round(profile.inspect_ms, 1) for profile in profiles):
        caption += " Times include SLIC."
    caption += " Cached FPS is the rate in batches once every image is encoded."
    columns = [column for column, _ in COSTS.values()]
    return Table(name, caption, key, ("Backbone", "Method", "Input", "K"), columns, lines, grouped=True)


def _labels(profile: Profile) -> tuple[str, str, str, str]:
    """Returns the backbone, the method with its changed settings, the input's side, and K."""
    changes = shown_changes(profile.changes)
    method = f"{profile.title} ({', '.join(changes)})" if changes else profile.title
    return backbone_name(profile.settings), method, str(profile.size), str(profile.shots)
