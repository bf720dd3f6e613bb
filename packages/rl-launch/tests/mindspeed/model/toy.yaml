toy:
  num_layers: 10
  hidden_size: 64
  num_attention_heads: 8
  attention_dropout: 0.0
  hidden_dropout: 0.0
