"""Everything written for people: the terminal, Markdown, plots and Prefect's artifacts."""
