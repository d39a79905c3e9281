# Edge classification: whether one trader on Bitcoin Alpha trusts another, from the ratings around both.
# Copy this beside rates.parquet (src, dst, label). Its `rating` is no feature, as the label is that number's sign.
name: bitcoin-trust
task: edge_classification
data:
  edges: {path: rates.parquet, label: label, split: null}  # by a hash of the pair: the file's split has no `val` rows
model: {type: auto}
