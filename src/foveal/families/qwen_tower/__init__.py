"""What the families built on Qwen2-VL share: a tower over patches at any resolution, and its inputs."""
