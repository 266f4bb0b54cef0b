"""Next-token prediction, DPO, GRPO and generation."""
