"""Runs an hour in a study, side by side and one at a time. Times are of whole commands, with their reports.

python benchmarks/jobs.py DATA [--imgsz 160] [--epochs 8] [--seeds 4]
"""

import argparse
from pathlib import Path

from common import fresh_folder, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--imgsz", type=int, default=160)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=4)
    flags = vars(parser.parse_args())
    alone = ours("ablate", **flags, jobs=1, out=fresh_folder("runs/alone")).seconds
    together = ours("ablate", **flags, out=fresh_folder("runs/together")).seconds
    for name, seconds in (("--jobs 1", alone), ("the default", together)):
        print(
            f"{name}: {seconds:.0f} s, {2 * flags['seeds'] * 3600 / seconds:.0f} runs an hour, {alone / seconds:.2f}×"
        )


if __name__ == "__main__":
    main()
