"""The long run of the fault harness. The tests have a short one."""

import sys
import tempfile
import time
from pathlib import Path

import cyclopts

from tests.encoders import run, train_arguments
from tests.faults.harness import Harness


def main(
    *,
    faults: int = 200,
    events: int = 1_000_000,
    seed: int = 0,
    keyed: bool = False,
    transactions: bool = True,
) -> None:
    """Injects every kind of fault in turn, in seeded random order, and audits the result."""
    folder = Path(tempfile.mkdtemp(prefix="foldstream-faults-"))
    print(f"Logs and state are in {folder}.", flush=True)
    run(*train_arguments(folder))
    started = time.monotonic()
    with Harness(folder / "bundle", folder, seed, keyed=keyed, transactional=transactions) as harness:
        plan: list[str] = []
        while len(plan) < faults:
            plan += harness.draw.sample(list(harness.faults), len(harness.faults))
        findings = harness.run(
            plan[:faults], rate=max(events // (3 * faults), 100), events=events, users=100_000
        )
    for name, count in sorted(harness.injected.items()):
        print(f"{count:4} {name}")
    print(f"{harness.injected.total()} faults in {time.monotonic() - started:.0f} s: {findings}")
    sys.exit(0 if findings.clean else 1)


if __name__ == "__main__":
    cyclopts.run(main)
