"""Imports the real ComfyUI into this process, on the CPU. Import this before anything from ComfyUI."""

import sys

from . import paths

sys.path.insert(0, str(paths.COMFYUI))

from comfy.cli_args import args

args.cpu = True
args.use_pytorch_cross_attention = True  # As on a GPU. The CPU's default cannot be compiled.
