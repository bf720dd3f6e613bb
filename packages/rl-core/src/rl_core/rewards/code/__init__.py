"""The `code` reward: reading a row's tests, and running a response's code against them in sandboxes."""
