"""LoRA on the longest sequence that fits. Blocks are tiled and offloaded as far as the length needs."""

import os

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # before torch uses the GPU

from common import BUDGET, DEVICE, HAS_GPU, load, parse_options, train, with_lora

import fxstruct

options = parse_options(__doc__, tokens=2048)
model = with_lora(load(options.model).to(DEVICE))
fxstruct.limit(model, BUDGET, offload=HAS_GPU)  # or most of the host's memory, as in offload="200GiB"
train(model, options)
