"""The models of time and memory that planning shares with the ranks. They need no torch."""
