"""Makes the demo's policy: `collect` demonstrations on a CPU, then `train` on a GPU."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    collecting = commands.add_parser("collect", help="needs PyBullet")
    collecting.add_argument("data", type=Path)
    collecting.add_argument("--files", type=int, default=12, help="of 2,000 frames each; a file's number is its seed")
    training = commands.add_parser("train")
    training.add_argument("data", type=Path)
    training.add_argument("checkpoint", type=Path, help="a new folder")
    training.add_argument("--seconds", type=float, default=240, help="stop by the clock")
    training.add_argument("--steps", type=int, help="stop after so many steps instead")
    training.add_argument("--batch", type=int, default=256)
    training.add_argument("--seed", type=int, default=0)
    arguments = vars(parser.parse_args())

    if arguments.pop("command") == "collect":
        from demo_policy.collect import collect

        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(collect, arguments["data"]), range(arguments["files"])))
    elif arguments["checkpoint"].exists():
        parser.error(f"{arguments['checkpoint']} exists")
    elif not any(arguments["data"].glob("*.npz")):
        parser.error(f"{arguments['data']} holds no demonstrations: run `collect` first")
    else:
        from demo_policy.train import train

        train(**arguments)


if __name__ == "__main__":
    main()
