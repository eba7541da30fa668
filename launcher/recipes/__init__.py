"""What verl, MindSpeed-RL, vLLM and a plain command need, as commands and changes to YAML."""
