"""The torch modules that run the blocks, and the pipeline stage that holds them. These import Megatron."""
