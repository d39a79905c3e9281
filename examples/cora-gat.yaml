# The GAT of Velickovic et al. (2018), for Cora with its public split.
# Copy this beside edges.parquet (src, dst) and nodes.parquet (id, features, label, split).
name: cora-gat
data:
  edges: {path: edges.parquet}
  nodes: {path: nodes.parquet}
  normalize: row
model: {type: gat, layers: 2, hidden: 8, heads: 8, dropout: 0.6}
train: {mode: full, epochs: 300, lr: 0.005, weight_decay: 5e-4}
