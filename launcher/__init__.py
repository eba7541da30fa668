"""A fault-tolerant launcher for training on Ray and Ascend NPU clusters."""
