"""What needs the installed Python package: the flags for C, and the check of a GPU."""

import argparse
import importlib.util
import sys

from ._native import FOLDER

parser = argparse.ArgumentParser(prog="python -m batchring", epilog="See also: batchring --help")
choice = parser.add_mutually_exclusive_group(required=True)
choice.add_argument(
    "--c-flags",
    action="store_true",
    help="print the compiler and linker flags for batchring.h and libbatchring.so",
)
choice.add_argument(
    "--check-gpu",
    action="store_true",
    help="check every GPU mode against the CPU, and time it; needs torch and an idle GPU",
)
parser.add_argument("--json", action="store_true", help="with --check-gpu: a JSON object a result")
arguments = parser.parse_args()
if arguments.json and not arguments.check_gpu:
    parser.error("--json goes with --check-gpu")
if arguments.check_gpu:
    if importlib.util.find_spec("torch") is None:
        sys.exit("--check-gpu needs torch: pip install torch, or run `batchring doctor` without it")
    from ._gpu_check import main

    sys.exit(main(arguments.json))
print(f"-I{FOLDER / 'include'} -L{FOLDER} -Wl,-rpath,{FOLDER} -lbatchring")
