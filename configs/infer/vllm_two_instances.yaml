# Two vLLM instances of 8 cards. Each does both prefill and decode.
vllm_version: 0.22.1
infer_model_name: Qwen3-8B
infer_model_path: /models/Qwen3-8B

pd_mode: 0
prefill_instance_count: 2
decode_instance_count: 0
tensor_parallel_size: 4
data_parallel_size: 2
enable_expert_parallel: false  # true for a mixture of experts

max_model_len: 12288
max_num_batched_tokens: 8192
max_num_seqs: 32
gpu_memory_utilization: 0.8
cudagraph_capture_sizes: [4, 8, 16, 32]
tool_call_enable: true
