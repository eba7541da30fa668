# GRPO with stock verl. Training and rollout take turns on the same cards.
hydra:
  searchpath:
    - pkg://verl.trainer.config

defaults:
  - ppo_trainer
  - _self_

algorithm:
  adv_estimator: grpo

data:
  train_files: /data/gsm8k/train.parquet
  val_files: /data/gsm8k/test.parquet
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 2048

actor_rollout_ref:
  model:
    path: /models/Qwen3-8B
  actor:
    optim:
      lr: 1e-6
    ppo_mini_batch_size: 64
    ppo_micro_batch_size_per_gpu: 2
  rollout:
    name: vllm
    n: 8
    tensor_model_parallel_size: 2
    log_prob_micro_batch_size_per_gpu: 4

trainer:
  device: npu
  nnodes: 2
  n_gpus_per_node: 8
  project_name: gsm8k
  experiment_name: qwen3_8b_grpo
  logger: [console]
  total_epochs: 3
  save_freq: 20
  default_local_dir: checkpoints/${trainer.experiment_name}
