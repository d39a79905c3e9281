# Multi-label classification: each film's genres, with an edge between films that share a director or an actor.
# Copy this beside edges.parquet (src, dst) and movie.parquet (id, features, label as a list, split).
name: imdb-genres
data:
  edges: {path: edges.parquet}
  nodes: {path: movie.parquet, features: [features], label: label, split: split}
model: {type: sage, layers: 2, hidden: 64, dropout: 0.5}
train: {mode: full, epochs: 60, lr: 0.005}
