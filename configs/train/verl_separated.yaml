# Aura's separated verl trainer. The launcher reads the keys shown here; start from the file that your Aura ships
# for the rest, which changes between its releases.
hydra:
  searchpath:
    - pkg://verl.trainer.config
    - file://configs/train/verl_conf

defaults:
  - fully_async_ppo_trainer
  - fully_async_ppo_trainer@verl_conf
  - _self_

agentic_ai: {mode: direct, log_level: INFO, log_dir: "${hydra:runtime.cwd}/logs"}
serve_conf: {host: 127.0.0.1, port: 8030}
direct_conf:
  entrypoints:
    - {job_type: verl_train, job_name: "${train_instances.0.name}", job_kwargs: {}}

verl_conf:
  total_train_steps: 300
  algorithm:
    adv_estimator: grpo
  extras:
    # Emptied whenever the trainer starts, so no checkpoint may lie inside it.
    weight_save_dir: ${hydra:runtime.cwd}/weights
    data_loader:
      train_data_path: /data/gsm8k/rl
  actor_rollout_ref:
    hybrid_engine: false
    model:
      path: /models/Qwen3-8B
    actor:
      strategy: fsdp2
      checkpoint:
        # With hf_model, the servers load a resumed step as it is, with no merge.
        save_contents: [model, optimizer, extra, hf_model]
  trainer:
    device: npu
    nnodes: 2
    n_gpus_per_node: 8
    save_freq: 20
    resume_mode: auto
    default_local_dir: ${hydra:runtime.cwd}/checkpoints/qwen3_8b_separated

train_instances:
  - name: grpo
    executor_num: 1
    resource_info: []
    executor_kwargs:
      work_mode: one_step_off
      train_engine: verl
      train_config: ${verl_conf}
      agent_service: ${agent_instances.0.name}
      infer_service: ${infer_instances.0.name}
      rollout_config:
        train_backend: verl
        weight_save_dir: ${verl_conf.extras.weight_save_dir}

agent_instances:
  - name: solver
    executor_num: 1
    resource_info: []
    executor_kwargs:
      agent_engine: rllm
      trajectory_save_dir: ${hydra:runtime.cwd}/outputs
      agent_engine_kwargs:
        agent_name: math
        tokenizer: ${verl_conf.actor_rollout_ref.model.path}
        max_prompt_length: 4096
        max_model_len: 12288
        n_parallel_agents: 256
        env_args: {max_steps: 4, tool_timeout: 300, trajectory_timeout: 3600}
      infer_service_params: {model: "${infer_instances.0.name}", temperature: 1.0, top_p: 1.0, max_tokens: 4096}

infer_instances:
  - name: Qwen3-8B
    executor_num: 1
    resource_info: []
    executor_kwargs:
      engine: vllm_proxy
      engine_kwargs:
        model_name: Qwen3-8B
        # The launcher adds the servers' addresses and sizes here, in its copy.
