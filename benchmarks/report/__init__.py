"""`make gpu-report`: checks and times rlcore on one GPU, and writes one Markdown file. See docs/guides/gpus.md."""
