"""`tinyds prep` as a script: python data_prep/prepare.py --recipe data_prep/tinystories.yaml"""

import sys

from tinyds.cli import main

if __name__ == "__main__":
    sys.exit(main(["prep", *sys.argv[1:]]))
