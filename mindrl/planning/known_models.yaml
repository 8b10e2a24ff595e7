# The shapes of the recipe library's models, so that they can be planned and rehearsed offline. Training never reads this.
meta-llama/Llama-3.2-1B-Instruct:
  {model_type: llama, num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 8192, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: true,
   rope_theta: 500000, rope_scaling: {rope_type: llama3, factor: 32.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
   original_max_position_embeddings: 8192}}
Qwen/Qwen2.5-7B-Instruct:
  {model_type: qwen2, num_hidden_layers: 28, hidden_size: 3584, intermediate_size: 18944, num_attention_heads: 28,
   num_key_value_heads: 4, vocab_size: 152064, max_position_embeddings: 32768, rope_theta: 1000000}
Qwen/Qwen2.5-32B:
  {model_type: qwen2, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 27648, num_attention_heads: 40,
   num_key_value_heads: 8, vocab_size: 152064, max_position_embeddings: 131072, rope_theta: 1000000}
Qwen/Qwen3-32B:
  {model_type: qwen3, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600, num_attention_heads: 64,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960, rope_theta: 1000000}
Qwen/Qwen3-30B-A3B:
  {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, intermediate_size: 6144, num_attention_heads: 32,
   num_key_value_heads: 4, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960, rope_theta: 1000000,
   num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, norm_topk_prob: true}
deepseek-ai/DeepSeek-V3:
  {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, intermediate_size: 18432,
   num_attention_heads: 128, vocab_size: 129280, max_position_embeddings: 163840, q_lora_rank: 1536, kv_lora_rank: 512,
   qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, n_routed_experts: 256, moe_intermediate_size: 2048,
   rope_scaling: {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}}
