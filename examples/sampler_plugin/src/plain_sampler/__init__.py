"""`rollout.backend: plain`. It reads each whole sequence again for every token: slow, and easy to trust."""
