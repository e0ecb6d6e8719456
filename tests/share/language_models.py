"""Tiny causal language models of transformers, with random weights."""

import torch

NAMES = (
    "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text phi phi3 phimoe gpt2 gpt_neo "
    "gpt_neox gptj gpt_bigcode opt bloom falcon mpt codegen xglm biogpt olmo olmo2 olmoe granite granitemoe cohere "
    "cohere2 stablelm starcoder2 persimmon nemotron glm glm4 helium smollm3 deepseek_v3 exaone4 gpt_oss lfm2 mamba"
).split()
_SIZES = {
    "vocab_size": 64,
    "hidden_size n_embd d_model word_embed_proj_dim": 64,
    "intermediate_size ffn_dim n_inner ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size": 96,
    "num_hidden_layers n_layer n_layers num_layers": 2,
    "num_attention_heads n_head n_heads num_heads attention_heads": 4,
    "num_key_value_heads num_experts_per_tok n_group": 2,
    "head_dim v_head_dim kv_lora_rank q_lora_rank": 16,
    "rotary_dim qk_rope_head_dim qk_nope_head_dim": 8,
    "num_local_experts num_experts n_routed_experts": 4,
    "topk_group first_k_dense_replace eos_token_id bos_token_id": 1,
    "max_position_embeddings n_positions max_seq_len": 128,
    "pad_token_id": 0,
}
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def language_model(name, **options):
    import transformers

    default = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for keys, size in _SIZES.items() for key in keys.split() if key in default}
    chosen = {key: options.pop(key) for key in ("attn_implementation", "experts_implementation") if key in options}
    config = transformers.AutoConfig.for_model(name, **{**sizes, **_OWN.get(name, {}), **options})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **chosen).float().eval()
    for parameter in model.parameters():  # Large enough for attention to matter.
        if parameter.ndim > 1:
            parameter.detach().normal_(0, 0.15)
    return model
