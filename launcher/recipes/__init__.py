"""What each trainer and vLLM need, as commands and changes to YAML."""
