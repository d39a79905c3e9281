"""Typed graphs, and graphs with times: each table goes through the readers of plain graphs, into one numbering."""
