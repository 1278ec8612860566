"""The command-line arguments that the benchmarks share."""

import argparse

DEFAULT_MODEL = "ask_vit_nano.cifar10"


def make_parser(description):
    """Return a parser of the arguments [MODEL] DATA."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"by default {DEFAULT_MODEL}")
    parser.add_argument("data")
    return parser
