# One prefill instance and one decode instance, of 8 cards each, passing the KV cache through Mooncake.
vllm_version: 0.22.1
infer_model_name: Qwen3-30B-A3B
infer_model_path: /models/Qwen3-30B-A3B

pd_mode: 1
kv_backend: mooncake
prefill_instance_count: 1
decode_instance_count: 1
tensor_parallel_size: 4
data_parallel_size: 2
enable_expert_parallel: true

max_model_len: 12288
max_num_batched_tokens: 8192
max_num_seqs: 32
gpu_memory_utilization: 0.8
cudagraph_capture_sizes: [4, 8, 16, 32]
