"""Every figure of docs/results/speed.md. It needs 25 GB of disk, and an hour on two idle cores."""

import argparse
import subprocess
import sys

PARTS = ("kernel", "convolve", "networks", "segment", "memory", "terabyte", "startup")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="|".join(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    failed = []
    for part in parts:  # each in a new process, so that none inherits another's threads or memory
        print(f"\n== {part}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.speed.{part}"]).returncode:
            failed.append(part)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
