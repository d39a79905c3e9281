# GraphSAGE on sampled mini-batches, for the Amazon Photo co-purchase graph.
# Copy this beside edges.parquet (src, dst) and nodes.parquet (id, features, label, split).
name: amazon-photo
data:
  edges: {path: edges.parquet}
  nodes: {path: nodes.parquet}
model: {type: sage, layers: 2, hidden: 64, dropout: 0.2, layer_norm: true}
cache: {size: 20%}
train: {mode: sampled, batch_size: 512, fanouts: [10, 10], epochs: 15, lr: 0.005}
