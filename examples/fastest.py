"""The fastest LoRA fine-tune that fits: compiled blocks, with offloading where it beats recomputing."""

from common import BUDGET, DEVICE, HAS_GPU, load, parse_options, train, with_lora

import fxstruct

options = parse_options(__doc__)
model = with_lora(load(options.model).to(DEVICE))
fxstruct.limit(model, BUDGET, compile=True, offload=HAS_GPU)
train(model, options)
