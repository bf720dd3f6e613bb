"""What is done to samples. A stage names the columns it reads and writes, and one function does its work."""
