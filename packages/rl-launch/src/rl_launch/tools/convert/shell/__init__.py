"""Works out which commands a Bash script would start, from its text alone. Nothing in it is ever run."""
