"""Reading the checkpoints of Megatron-LM and MindSpeed, in one process and without Megatron."""
