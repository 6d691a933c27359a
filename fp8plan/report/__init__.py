"""Reports on plans, diffs and check results, for the terminal, Markdown and HTML."""
