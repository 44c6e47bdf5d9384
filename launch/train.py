"""Start training under `deepspeed`, `torchrun` or plain `python`. See `python launch/train.py --help`."""

import sys

from tinyds.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
