"""Every causal, masked and sequence-to-sequence model in Transformers, at a small size, under a limit.

python -m tests.architectures               # all of them
python -m tests.architectures llama t5      # some, by model type

Each trains for three steps with the plain model's gradients. No step may go over a budget that another meets.
"""

import argparse
import copy
import multiprocessing
import os
import random
import resource
import warnings
from collections import defaultdict
from concurrent import futures

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # a few configurations would fetch a backbone's

import numpy as np
import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import fxstruct
from benchmarks.meter import peak_bytes

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
BATCH, LENGTH, VOCABULARY, LAYERS, SHARE = 8, 64, 1024, 4, 0.5
MOST_WEIGHTS, MOST_BYTES, SECONDS = 30_000_000, 3 * 2**30, 120
SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "entity_vocab_size shape_vocab_size encoder_hash_byte_group_vocab",
    128: "ffn_dim d_ff dff d_inner n_inner intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "dim_ff hidden_dim feed_forward_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm "
    "prefix_dense_intermediate_size",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size out_hidden_size input_embedding_size output_embedding_size d_embed "
    "hidden_size_global pooler_hidden_size projection_dim true_hidden_size cross_attention_hidden_size "
    "audio_hidden_size d_latents entity_emb_size pronunciation_embed_dim shape_embed_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "kv_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size sliding_window o_lora_rank "
    "expert_intermediate_size intra_bottleneck_size mamba_dt_rank num_latents",
    16: "head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim qk_head_dim mamba_d_head "
    "linear_key_head_dim linear_value_head_dim mamba_chunk_size chunk_size mamba_head_dim global_head_dim "
    "hidden_size_per_layer_input index_head_dim linear_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size",
    LAYERS: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads index_n_heads "
    "linear_num_value_heads attention_heads linear_num_heads zero_expert_num num_self_attends_per_block",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_expert_group",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = (
    "num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers",
    "num_decoder_layers", "num_encoder_layers", "depth",
)  # fmt: skip
UNSET = {
    "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
    "head_dim": 16, "num_key_value_heads": 4, "vocab_size": VOCABULARY, "indexer_n_heads": 4,
    "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 32, "indexer_compress_ratio": 4,
}  # fmt: skip
# What the table above gets wrong, by model type.
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 4, "rotary_dim": 8},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1, 3], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mobilebert": {"embedding_size": 32, "true_hidden_size": 32},
    "perceiver": {"max_position_embeddings": LENGTH},
    "reformer": {  # it seeds its dropout and its hashes from the system
        "axial_pos_shape": [8, 8],
        "axial_pos_embds_dim": [32, 32],
        "hash_seed": 0,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
}


def shrunk(settings, keeps_depth):
    """The settings of a configuration, and of those inside it, at a small size."""
    depth = next((settings[name] for name in DEPTHS if type(settings.get(name)) is int), 0)
    found = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value, keeps_depth) | OWN.get(value.get("model_type"), {})
        elif name in DEPTHS:
            value = LAYERS if type(value) is int and not keeps_depth else value
        elif type(value) is int and name in SMALL:
            value = min(value, SMALL[name])
        elif value is None and name in UNSET:
            value = UNSET[name]
        elif type(value) is int and str(name).endswith(("token_id", "token_index")) and value >= VOCABULARY:
            value = 3 + value % 29
        elif isinstance(value, (list, tuple)) and len(value) == depth > 0 and not keeps_depth:
            kinds = [item for index, item in enumerate(value) if item not in value[:index]]
            value = ((kinds if name.endswith(("type", "types")) else value) * LAYERS)[:LAYERS]
        found[name] = value
    if "qk_rope_head_dim" in found and "head_dim" in found:
        found["head_dim"] = found["qk_rope_head_dim"] or found["head_dim"]
    return found


def build(task, kind, keeps_depth):
    name = TASKS[task][kind]
    cls = getattr(hf, name if isinstance(name, str) else name[0])
    settings = shrunk(cls.config_class().to_dict(), keeps_depth) | OWN.get(kind, {})
    if task == "causal" and "is_decoder" in settings:
        settings["is_decoder"] = True
    if "pad_token_id" in settings and settings["pad_token_id"] is None:
        settings["pad_token_id"] = 0
    if task == "seq2seq" and settings.get("decoder_start_token_id") is None:
        settings["decoder_start_token_id"] = 0
    config = cls.config_class.from_dict(settings)
    with torch.device("meta"):
        if (
            count := sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
        ) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    return cls(config).float().train(), min(VOCABULARY, getattr(config.get_text_config(), "vocab_size", 64))


def step(model, ids, seed):
    """The gradients. The seed changes from step to step, and with it the layers that LayerDrop skips."""
    model.zero_grad()
    torch.manual_seed(seed)
    np.random.seed(seed)
    model(input_ids=ids, labels=ids.clone()).loss.mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def check(task, kind, keeps_depth=False):
    """Returns an outcome and its details. An outcome in capitals is a failure."""
    torch.manual_seed(0)
    try:
        plain, vocabulary = build(task, kind, keeps_depth)
        model, expected = copy.deepcopy(plain), []
        ids = torch.randint(min(32, vocabulary // 2), vocabulary, (BATCH, LENGTH))
        budget = int(SHARE * peak_bytes(lambda: expected.append(step(plain, ids, 0))))
        expected += [step(plain, ids, seed) for seed in (1, 2)]
    except Exception as error:
        if not keeps_depth:  # other settings may name its layers
            return check(task, kind, keeps_depth=True)
        return "does not train at this size without a limit", f"{type(error).__name__}: {error}"
    peaks = []
    try:
        fxstruct.limit(model, budget)
        for seed, wanted in enumerate(expected):
            found = step(model, ids, seed)
            peaks.append(fxstruct.plan_of(model).measured_peak_bytes)
            floor = 1e-3 * max(gradient.nan_to_num().abs().max() for gradient in wanted.values())
            if found.keys() != wanted.keys():
                return "DIFFERS", f"step {seed}: {found.keys() ^ wanted.keys()}"
            for name, gradient in wanted.items():
                scale = float(max(gradient.nan_to_num().abs().max(), floor)) if gradient.numel() else 0
                if not torch.allclose(found[name], gradient, rtol=0, atol=1e-3 * scale, equal_nan=True):
                    return "DIFFERS", f"step {seed}: {name}"
        shares = " ".join(f"{peak / budget:.3f}" for peak in peaks)
    except Exception as error:
        return "CRASHES", f"{type(error).__name__}: {error}"
    if max(peaks) <= budget:
        return "fits", shares
    return ("GOES OVER" if min(peaks) <= budget else "cannot meet the budget"), shares


def confine():
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))


def isolated(task, kind):
    """`check` in a process of its own, since a configuration that stays large may never finish."""
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"), confine) as pool:
        try:
            return pool.submit(check, task, kind).result()
        except futures.BrokenExecutor:
            return "ENDS ITS PROCESS", f"it crashed, or took over {SECONDS} s of CPU time"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--start", type=int, default=0)
    options, outcomes = parser.parse_args(), defaultdict(list)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    models = [(task, kind) for task in TASKS for kind in TASKS[task] if kind in (options.kinds or [kind])]
    random.Random(0).shuffle(models)  # so that a run that is cut short is a fair sample
    check("causal", "llama")  # each process then starts with torch's lazy imports done
    for task, kind in models[options.start :]:
        outcome, details = isolated(task, kind)
        outcomes[outcome].append(kind)
        print(f"{task} {kind}: {outcome}: {' '.join(details.split())[:200]}", flush=True)
    for outcome, kinds in sorted(outcomes.items()):
        print(f"{len(kinds)} of {len(models[options.start :])}: {outcome}")
    return any(outcome.isupper() for outcome in outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
