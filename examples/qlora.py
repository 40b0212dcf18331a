"""QLoRA: adapters on 4-bit weights. `prepare_model_for_kbit_training` is not needed."""

import tempfile

import transformers
from common import BUDGET, DEVICE, DTYPE, HAS_GPU, load, parse_options, train, with_lora

import fxstruct

options = parse_options(__doc__)
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPE
)
with tempfile.TemporaryDirectory() as folder:
    if not options.model:  # weights are quantized as they load
        load(None).save_pretrained(folder)
    model = with_lora(load(options.model or folder, quantization_config=four_bits, device_map=DEVICE))
fxstruct.limit(model, BUDGET, offload=HAS_GPU)
train(model, options)
