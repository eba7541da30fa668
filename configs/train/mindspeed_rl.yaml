# Aura's MindSpeed-RL trainer, over the template that Aura keeps in configs/train/msrl_conf/.
defaults:
  - msrl_conf: base_integrated_grpo_trainer_template_qwen3_30b
  - _self_

agentic_ai: {mode: direct, log_level: INFO, log_dir: "${hydra:runtime.cwd}/logs"}
serve_conf: {host: 127.0.0.1, port: 8030}
direct_conf:
  entrypoints:
    - {job_type: msrl_train, job_name: "${train_instances.0.name}", job_kwargs: {}}

msrl_conf:
  megatron_training:
    tokenizer_name_or_path: /models/Qwen3-30B-A3B
    data_path: /data/gsm8k/rl
    dataset_additional_keys: [labels]
    train_iters: 300
    save_interval: 20
  actor_config:
    # The initial weights. On a resume the launcher loads from `save`, and keeps these as the reference model.
    load: /models/Qwen3-30B-A3B-mcore
    save: ${hydra:runtime.cwd}/checkpoints/qwen3_30b
    # The template drops the optimizer's state, which a resume needs.
    no_save_optim: false
    no_load_optim: false
  rl_config:
    actor_resource:
      num_npus: 16
  generate_config:
    weight_save_dir: ${hydra:runtime.cwd}/weights
    infer_tensor_parallel_size: ${infer_instances.0.executor_kwargs.engine_kwargs.tensor_parallel_size}
    infer_expert_parallel_size: ${infer_instances.0.executor_kwargs.engine_kwargs.data_parallel_size}

train_instances:
  - name: grpo
    executor_num: 1
    resource_info: []
    executor_kwargs:
      work_mode: one_step_off
      train_engine: mindspeed_rl
      train_config: ${msrl_conf}
      agent_service: ${agent_instances.0.name}
      infer_service: ${infer_instances.0.name}

agent_instances:
  - name: solver
    executor_num: 1
    resource_info: []
    executor_kwargs:
      agent_engine: rllm
      trajectory_save_dir: ${hydra:runtime.cwd}/outputs
      agent_engine_kwargs:
        agent_name: math
        tokenizer: ${msrl_conf.megatron_training.tokenizer_name_or_path}
        max_prompt_length: 4096
        max_model_len: 12288
        n_parallel_agents: 256
        env_args: {max_steps: 4, tool_timeout: 300, trajectory_timeout: 3600}
      infer_service_params: {model: "${infer_instances.0.name}", temperature: 1.0, top_p: 1.0, max_tokens: 4096}

infer_instances:
  - name: Qwen3-30B-A3B
    executor_num: 1
    resource_info: []
    executor_kwargs:
      engine: vllm_proxy
      engine_kwargs:
        model_name: Qwen3-30B-A3B
        # The launcher adds the servers' addresses and sizes here, in its copy.
