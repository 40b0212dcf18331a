"""The race's file of results, and the table, verdicts and plot that are made from it."""

import json
import statistics

from benchmarks.race.jobs import JOBS, MACHINES, USUAL

GIB = 2**30
SLOWEST = 0.99  # of the peer's speed, on any job
# Each set of jobs, and the least share of the speed that it has with endless memory.
SETS = {"usual jobs": (USUAL, 0.96), "other machines": (MACHINES, 0.87)}
RIVALS = {"eager": ["eager"], "liger": ["liger"], "compiled": ["liger", "compiled"]}  # whose peers a race has
TITLES = {"eager": "Eager kernels", "liger": "Liger's kernels", "compiled": "compile=True"}


def load(path):
    return json.loads(path.read_text()) if path.exists() else {"jobs": {}}


def add(path, setting, job, race, who, run):
    results = load(path)
    if results.setdefault("setting", setting) != setting:
        raise SystemExit(f"{path} has results from {results['setting']}. Give --out another file.")
    results["jobs"].setdefault(job, {}).setdefault(race, {})[who] = run
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def describe(race, run, verbose):
    line = f"  {race + ', ' + run['stack']:60} "
    if "fault" in run:
        return line + run["fault"]
    line += f"{run['tokens_per_second']:7,.0f} tokens/s {run['peak'] / GIB:5.1f} GiB"
    line += f" {run['pinned'] / GIB:4.0f} pinned  "
    line += "".join(
        f" {key} {run[key]:.2f} s" for key in ("device", "host", "start", "host's start") if key in run
    )
    kernels = ", ".join(f"{kernel} {seconds:.3f}" for kernel, seconds in run.get("busiest", {}).items())
    return "\n      ".join(
        [line, *filter(None, [run["rates"], *([kernels, *run["warnings"]] if verbose else ())])]
    )


def speeds(results, race, names=JOBS):
    """By job, the fastest peer's tokens a second and fxstruct's: 0 if it does not fit, None if not run."""

    def best(runs):
        return max((run.get("tokens_per_second", 0) for run in runs if run), default=None)

    jobs = {
        name: results["jobs"][name]
        for name in names
        if "fxstruct" in results["jobs"].get(name, {}).get(race, {})
    }
    return {
        name: (best(job.get(rival, {}).get("peer") for rival in RIVALS[race]), best([job[race]["fxstruct"]]))
        for name, job in jobs.items()
    }


def lead(pairs):
    ratios = [ours / theirs for theirs, ours in pairs if theirs and ours]
    return statistics.geometric_mean(ratios) if ratios else None


def _figure(speed):
    return "" if speed is None else f"{speed:,.0f}" if speed else "does not fit"


def _start(run):
    return f", starts in {max(run['start'], 0):.0f} s" if "start" in run else ""


def table(results):
    """In Markdown. A start is what the first steps take beyond settled ones."""
    races = {race: found for race in RIVALS if (found := speeds(results, race))}
    rows = [["Job", *(title for race in races for title in (f"{TITLES[race]}: by hand", "fxstruct"))]]
    rows.append(["---"] * len(rows[0]))
    for name in (name for name in JOBS if any(name in found for found in races.values())):
        rows.append([JOBS[name].title])
        for race, found in races.items():
            theirs, ours = map(_figure, found.get(name, (None, None)))
            rows[-1] += [theirs, ours + _start(results["jobs"][name].get(race, {}).get("fxstruct", {}))]
    for title, (jobs, _) in SETS.items():
        leads = [lead(speeds(results, race, jobs).values()) for race in races]
        cells = [cell for x in leads for cell in ("", f"{x:.2f} times" if x else "")]
        rows += [[f"Geometric mean, {title}", *cells]] if any(leads) else []
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def misses(results, names, races):
    found = []
    for race in races:
        pairs = speeds(results, race, names)
        for name, (theirs, ours) in pairs.items():
            if not ours:
                found.append(f"{name}, {race}: no step")
            elif theirs and ours < SLOWEST * theirs:
                found.append(f"{name}, {race}: {ours / theirs:.2f} of the peer's speed")
        for title, (jobs, target) in SETS.items():
            if pairs.keys() >= jobs.keys():
                bounds = (
                    results["jobs"][name][race].get("bound", {}).get("tokens_per_second") for name in jobs
                )
                share = lead((bound, pairs[name][1]) for name, bound in zip(jobs, bounds, strict=True))
                if share and share < target:
                    found.append(f"{race}, {title}: {share:.2f} of endless memory's speed, under {target}")
    return found


def draw(results, path):
    """A panel for each race. Bars are in proportion to the peer's speed, and labelled in tokens a second."""
    from matplotlib.figure import Figure

    races = {race: found for race in RIVALS if (found := speeds(results, race))}
    names = [name for name in JOBS if any(name in found for found in races.values())]
    figure = Figure(figsize=(2.5 + 3.2 * len(races), 1.6 + 0.55 * len(names)), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(races), sharex=True, sharey=True, squeeze=False)[0]
    sides = ("the fastest stack tuned by hand", "#9aa0a6", -0.2), ("fxstruct", "#1f6fb5", 0.2)
    for panel, (race, found) in zip(panels, races.items(), strict=True):
        for side, (label, colour, shift) in enumerate(sides):
            places = [names.index(name) + shift for name in found]
            widths = [(pair[side] or 0) / (pair[0] or pair[1] or 1) for pair in found.values()]
            bars = panel.barh(places, widths, 0.38, color=colour, label=label)
            panel.bar_label(bars, [_figure(pair[side]) for pair in found.values()], padding=3, fontsize=8)
        panel.set(title=TITLES[race], xlabel="speed over the peer's", xmargin=0.22)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), [JOBS[name].title for name in names])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(
        "Tokens a second, {clock} on {hardware}, torch {torch}".format(**results["setting"]), wrap=True
    )
    figure.savefig(path)
