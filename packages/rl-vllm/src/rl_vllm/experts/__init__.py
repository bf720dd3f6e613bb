"""Expert load balancing: counting tokens per expert, and a placement that evens them out."""
