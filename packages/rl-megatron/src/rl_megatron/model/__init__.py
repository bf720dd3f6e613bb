"""The model: Megatron's layers, around our own attention, routing and heads."""
