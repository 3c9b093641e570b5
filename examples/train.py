"""Trains a small language model on English text, and saves it for generate.py. This is `fla train`.

python examples/train.py --output runs/demo
python examples/train.py --output runs/mine --text book.txt --config config.json --steps 5000
"""

import argparse

from fla.cli.arguments import Parser, add_train_arguments
from fla.cli.train import run

if __name__ == "__main__":
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_train_arguments(parser)
    run(parser.parse_args())
