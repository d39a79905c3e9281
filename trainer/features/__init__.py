"""How a rank keeps its rows of features: in a compact form where there is one, and in a file where memory is short."""
