"""The table of what methods cost."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from registry.profiles import Profile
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


def profile_label(profile: Profile) -> str:
    """Its title, with the user's changes."""
    changes = shown_changes(profile.changes)
    return f"{profile.title} ({', '.join(changes)})" if changes else profile.title


def latest_profiles(profiles: Iterable[Profile]) -> list[Profile]:
    """Of those that a table could not tell apart, as after an edit, only the newest."""
    return [
        *{
            (
                each.device,
                each.precision,
                each.method,
                each.settings["backbone"],
                profile_label(each),
                each.size,
                each.shots,
            ): each
            for each in sorted(profiles, key=lambda profile: profile.created)
        }.values()
    ]


def cost_tables(profiles: Iterable[Profile]) -> list[Table]:
    """One table for each device and precision, as times from different ones do not compare."""
    groups = defaultdict(list)
    for profile in latest_profiles(profiles):
        groups[digest([profile.device, profile.precision])].append(profile)
    newest = {key: max(profile.created for profile in group) for key, group in groups.items()}
    names = unique_names(dict.fromkeys(groups, "costs"), newest)
    tables: list[Table] = []
    for key, group in groups.items():
        device, precision = group[0].device, group[0].precision
        lines = [
            Line(
                (backbone_name(each.settings), profile_label(each), str(each.size), str(each.shots)),
                [Estimate(cost(each)) for _, cost in COSTS.values()],
                [f"Unlabelled images in an episode: {each.unlabelled}."] * bool(each.unlabelled),
            )
            for each in group
        ]
        caption = f"The cost of one uncached episode on {device}, in {precision}."
        if any(round(profile.inspect_ms, 1) for profile in group):
            caption += " Times include SLIC."
        caption += " Cached FPS is the rate in batches once every image is encoded."
        columns, headers = [column for column, _ in COSTS.values()], ("Backbone", "Method", "Input", "K")
        tables.append(
            Table(names[key], caption, key, headers, columns, sorted(lines, key=lambda line: line.labels), True)
        )
    return tables


def component_table(profile: Profile) -> Table:
    """A method's parameters and work, part by part."""
    lines = [
        Line((name,), [Estimate(each) for each in (cost.parameters, cost.learnable, cost.macs / 1e9, cost.flops / 1e9)])
        for name, cost in [*profile.components.items(), ("total", profile.total)]
    ]
    counts = [Column("", title, 0, ",.0f") for title in ("Parameters", "Learnable")]
    columns = [*counts, *(Column("", title, 0, ".3f") for title in ("GMACs", "GFLOPs"))]
    caption = (
        f"{profile_label(profile)} on {backbone_name(profile.settings)}, {profile.size} pixels, {profile.shots}-shot."
    )
    return Table(f"components-{profile.identity[:8]}", caption, profile.identity, ("Component",), columns, lines)
