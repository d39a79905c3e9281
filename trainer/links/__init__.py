"""Link prediction on a rank: heads, negatives and losses for training; ranking and search for scoring."""
