"""The process that decides what is done next. It hands out prompts and reads verdicts."""
