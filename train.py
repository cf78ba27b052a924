"""Trains a recipe under any launcher: horovodrun -np 4 python train.py --config mnist.yaml"""

import sys

from hvdtrain.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
