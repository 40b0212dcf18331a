"""How fxstruct and its peers do on the differential cases, kind by kind, as a Markdown table.

python -m benchmarks.transparency
"""

import argparse
import importlib.util
import logging
import sys
import warnings
from collections import Counter

import torch
import torch._inductor.config

from tests.cases import KINDS, cases_of
from tests.cases.adapters import FXSTRUCT, PEERS
from tests.cases.harness import judge

TOOLS = FXSTRUCT | PEERS


def cell(counts):
    failures = [
        f"{counts[status]} {word}"
        for status, word in (("silent", "wrong"), ("loud", "raise"))
        if counts[status]
    ]
    return ", ".join([f"{counts['pass']}/{counts.total()}", *failures])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tools", nargs="*", default=list(TOOLS), help=f"default: {', '.join(TOOLS)}")
    tools = parser.parse_args().tools
    if "fairscale" in tools and not importlib.util.find_spec("fairscale"):
        print("Leaving fairscale out. To include it: pip install fairscale", file=sys.stderr)
        tools.remove("fairscale")
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch._inductor.config.fallback_random = True  # draw the same numbers as eager

    print("| Kind |", " | ".join(tools), "|\n" + "|---" * (len(tools) + 1) + "|")
    totals = {tool: Counter() for tool in tools}
    for kind, module in KINDS.items():
        row = {tool: Counter() for tool in tools}
        for tool in tools:
            adapter, exempt = TOOLS[tool]
            for build in cases_of(module):
                if not build.flags & exempt:
                    result = judge(build, adapter)
                    row[tool][result.status] += 1
                    if result.status != "pass":
                        print(f"{tool}: {build.__name__}: {result.reason}", file=sys.stderr)
            totals[tool] += row[tool]
        print(f"| {kind} |", " | ".join(map(cell, row.values())), "|", flush=True)
    print("| All |", " | ".join(map(cell, totals.values())), "|")


if __name__ == "__main__":
    main()
